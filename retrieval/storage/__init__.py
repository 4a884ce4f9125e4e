"""The SQLite database that stores shapes and their sources."""
