"""Predictions that only advise: CPU use, failure, and use by size hints."""
