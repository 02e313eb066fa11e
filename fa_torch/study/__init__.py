"""Drives the stacks of any task, and owns the run folder."""
