"""Agents whose values come from a network. `steps` has their TD targets."""
