"""Typed configs: schema, YAML, overrides and sweeps. Imports no torch."""
