"""A trained model, and its forecast for one job."""
