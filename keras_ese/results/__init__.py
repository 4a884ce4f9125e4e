"""`Instances`, the result of segmentation, with its measurements and file formats."""
