"""Configuration, the risk budget and decide()."""
