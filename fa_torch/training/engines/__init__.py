"""Engines take the steps of training. `module` defines the result, and the others reach it faster."""
