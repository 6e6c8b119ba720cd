"""What runs on compute nodes, and its installation."""
