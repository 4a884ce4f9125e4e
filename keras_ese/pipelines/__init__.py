"""Complete workflows, shared by the command line and Python callers."""
