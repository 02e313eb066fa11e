"""`init`: assign roles to the columns of a new table, and write a config for it."""
