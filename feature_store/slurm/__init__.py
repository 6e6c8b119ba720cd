"""Runs Slurm's commands, and reads the site's limits."""
