"""Which CPU frequency costs a job the least energy."""
