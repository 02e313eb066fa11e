"""Semi-gradient temporal-difference learning: prediction and control."""
