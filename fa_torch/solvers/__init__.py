"""Exact solvers for linear and polynomial models."""
