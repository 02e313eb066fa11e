"""Atomically written files, with their format numbers."""
