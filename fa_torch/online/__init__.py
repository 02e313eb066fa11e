"""What bandits and TD share: replay and exploration."""
