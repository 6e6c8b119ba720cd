"""`slurmfit agent`: samples a node's jobs, reports on them, and requeues a borrower when the node is nearly full."""
