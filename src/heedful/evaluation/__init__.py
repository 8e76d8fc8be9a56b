"""What a trained team does."""
