"""Mails to the users who ask for far more than they use."""
