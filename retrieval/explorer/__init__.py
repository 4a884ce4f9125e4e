"""A local page for browsing and searching an index."""
