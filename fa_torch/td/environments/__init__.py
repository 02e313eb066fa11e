"""Where transitions come from: compiled dynamics, logs and Gymnasium."""
