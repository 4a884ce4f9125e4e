"""Keras layers and tensor ops, restricted to ops that every export format can convert."""
