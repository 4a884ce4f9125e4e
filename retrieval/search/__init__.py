"""Nearest-neighbor search, re-ranking and outlier detection."""
