"""Fits models to history, and keeps their versions in the store."""
