"""What `setup` and `uninstall` change. Each plans from the site as it is, so either can be run again."""
