"""Gradient descent on stacks of models."""
