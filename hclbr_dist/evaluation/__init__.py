"""Held-out pairs, metrics, baselines, what validation chooses, and comparing runs."""
