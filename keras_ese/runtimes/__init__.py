"""Runtimes that run exports in this process. Only the SavedModel runtime imports TensorFlow."""
