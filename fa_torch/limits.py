"""Bounds set well above real use, so that a typing mistake is refused before it fills the memory."""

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
WALK_STATES = 5_000  # Their true values are solved for exactly.
FEATURES = 20_000_000  # Tiles, groups or table entries of one TD agent.
DENSE_FEATURES = 200_000  # Features that are all computed at every step.
LSTD_FEATURES = 5_000
ARMS = 10_000
RIDGE_TERMS = 2_000  # Of a linear bandit or a reward model, whose memory is arms x terms².
CONTEXTS = 100_000  # Distinct ones that a tabular bandit tells apart.
MAGNITUDE = 1e30  # Of a bandit's rewards and contexts, whose powers must stay finite.
