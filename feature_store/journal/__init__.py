"""Files that hold log records until the store has them."""
