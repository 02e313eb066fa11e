"""Contextual bandits: agents, simulated environments, the live bandit, and off-policy evaluation."""
