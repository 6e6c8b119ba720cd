"""The configuration file: its keys, its rules and its checks."""
