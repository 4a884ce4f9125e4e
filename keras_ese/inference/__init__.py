"""The `segment` method that every runtime shares, and the metadata of a model."""
