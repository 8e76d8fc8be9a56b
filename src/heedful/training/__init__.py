"""Learning from rollouts."""
