"""Function approximators as ordinary modules."""
