"""Checkpoints and their migrations. They hold state dicts only."""
