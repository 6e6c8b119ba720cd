"""The demonstration: generated history, and a stand-in for slurmctld."""
