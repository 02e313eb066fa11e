"""Tables, built-in data sets, encoding and splits."""
