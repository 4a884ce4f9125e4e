"""Polygons, masks, and the encoding of outlines as short vectors, in NumPy."""
