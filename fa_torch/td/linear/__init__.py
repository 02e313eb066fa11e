"""Agents whose values are linear in the features. `rules` has their updates."""
