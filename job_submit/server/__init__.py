"""The daemon that answers the hook."""
