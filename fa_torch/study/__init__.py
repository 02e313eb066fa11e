"""Trains any task's stacks, and manages the run folder."""
