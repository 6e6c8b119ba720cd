"""What is known of similar jobs: how they are grouped, and a summary of each group's latest runs."""
