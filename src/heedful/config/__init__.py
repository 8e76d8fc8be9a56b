"""Settings: their schemas, their defaults, and how they are read and checked."""
