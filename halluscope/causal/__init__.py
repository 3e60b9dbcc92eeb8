"""Measures how edits to a model's activations change its preference for true answers."""
