"""Files that a crash cannot tear, with their format numbers."""
