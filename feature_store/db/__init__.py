"""The store, on Postgres or SQLite."""
