"""A training run: from a config to a run directory."""
