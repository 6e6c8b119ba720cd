"""Advice before submission, served apart from the submit path."""
