"""The files that slurmctld runs, and their installation."""
