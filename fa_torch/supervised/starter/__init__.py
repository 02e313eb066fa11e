"""`init`: assign_roles the columns of a new table, and write a config for it."""

from fa_torch.supervised.starter.config import starter

__all__ = ["starter"]
