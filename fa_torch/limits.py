"""Bounds set well above real use, so that a slip of the keyboard is refused before it fills the memory."""

CONFIG_BYTES = 1_000_000
CONFIG_DEPTH = 20
CONFIG_VALUES = 100_000  # Counted after YAML aliases are expanded.
SETTINGS = 20_000
MEMBERS = 1_000_000
POLYNOMIAL_DEGREE = 100
POLYNOMIAL_TERMS = 100_000
PARAMETERS = 1_000_000_000
COLUMNS = 100_000
CATEGORIES = 10_000  # One-hot columns made from one column.
CLASSES = 1_000
