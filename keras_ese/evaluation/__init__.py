"""Metrics for models, and reconstruction studies of codecs and datasets."""
