"""The built-in worlds, one to a file, and the parts that they share."""
