"""The slurmfit command and its reports."""
