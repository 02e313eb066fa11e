"""The small integers by which losses and optimiser settings are named to both numba and torch code."""

from typing import Final

SQUARED: Final = 0  # Summed over outputs.
LOGISTIC: Final = 1  # Cross-entropy of one logit against a probability.
HUBER: Final = 2  # e² up to |e| = 1, and 2|e| - 1 beyond.
SOFTMAX: Final = 3  # Cross-entropy of K logits against a class index.

# The columns of the (M, 6) table of what may differ between members.
L1: Final = 0
L2: Final = 1
WEIGHT_DECAY: Final = 2
MOMENTUM: Final = 3  # Adam's first beta.
BETA2: Final = 4
EPSILON: Final = 5
