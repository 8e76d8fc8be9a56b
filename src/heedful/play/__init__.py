"""A team playing in many environments at once."""
