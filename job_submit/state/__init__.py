"""What the processes on one controller share: the state directory, and the way they log."""
