"""The `triton` engine: built-in networks on a GPU."""
