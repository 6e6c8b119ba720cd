"""Decides on limits. It is pure: no SQL, files or clock."""
