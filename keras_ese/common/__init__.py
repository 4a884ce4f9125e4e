"""Infrastructure with no knowledge of segmentation: files, validation, extras and notebooks."""
