"""What the models of memory and time read about a job."""
