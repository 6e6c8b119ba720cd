"""What to do about it: policy, server, guardian, replay and the command line."""
