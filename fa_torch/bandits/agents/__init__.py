"""The agents, which the simulation and the live bandit share. The LinUCB update is in linucb.py."""
