"""The slurmfit command."""
