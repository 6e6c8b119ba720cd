"""What happened: job runs, their features, decisions and site limits."""
