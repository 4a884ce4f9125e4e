"""Shape retrieval: index polygons and search them by similarity, without importing TensorFlow."""

from retrieval.descriptors.silhouettes import outline_of, read_silhouette
from retrieval.filters import Between, Filter
from retrieval.index import ShapeIndex
from retrieval.plotting import plot_matches
from retrieval.records import Match, Shape, Source

__all__ = [
    "Between",
    "Filter",
    "Match",
    "Shape",
    "ShapeIndex",
    "Source",
    "outline_of",
    "plot_matches",
    "read_silhouette",
]
