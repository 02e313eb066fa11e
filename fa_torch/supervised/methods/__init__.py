"""The two ways to fit members: exact solvers, and gradient descent."""
