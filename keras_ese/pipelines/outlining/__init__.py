"""Conversion of box labels to model-labelled outlines, which are written as LabelMe files."""

DEFAULT_MODEL = "facebook/sam2.1-hiera-tiny"
