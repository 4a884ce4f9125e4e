"""Backbones: networks from an image to a feature pyramid."""
