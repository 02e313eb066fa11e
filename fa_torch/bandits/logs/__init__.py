"""Tables of logged rounds, as off-policy evaluation and `Bandit.learn_from` read them."""
