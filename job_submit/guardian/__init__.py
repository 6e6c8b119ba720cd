"""Extends, restores and requeues jobs that were capped."""
