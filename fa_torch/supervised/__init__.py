"""Regression and classification studies: selection, refit and prediction."""
