"""Networks, detectors and their losses."""
