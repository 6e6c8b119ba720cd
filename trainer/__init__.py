"""What will happen: models of peak memory and run time. Knows nothing of policy."""
