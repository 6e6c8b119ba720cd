"""Summaries and pages, for a replay and for the live site alike."""
