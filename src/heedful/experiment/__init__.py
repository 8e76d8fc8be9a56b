"""Whole jobs: a training run, and a comparison of many."""
