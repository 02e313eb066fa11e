"""Fixed feature maps."""
