"""Bridges between heedful's worlds and other libraries' environments."""
