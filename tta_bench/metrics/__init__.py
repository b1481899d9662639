"""Metric definitions and the bootstrap."""
