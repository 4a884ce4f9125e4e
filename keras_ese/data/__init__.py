"""Datasets of labeled images, and readers for the formats of common annotation tools."""

from keras_ese.data.dataset import Dataset
from keras_ese.data.faults import Fault
from keras_ese.data.sample import Sample

__all__ = ["Dataset", "Fault", "Sample"]
