"""What is asked of the XLA compiler, for speed alone."""
