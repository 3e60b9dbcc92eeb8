"""Metrics, baselines and evaluations, computed from tables of scores."""
