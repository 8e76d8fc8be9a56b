"""Results as people read them. Nothing here loads JAX."""
