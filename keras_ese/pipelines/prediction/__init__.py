"""Batch prediction: from image and video files to an output directory."""

# Defined here so that the command's help text can show it without importing the pipeline.
DEFAULT_FORMATS = ("overlay", "csv", "coco")
