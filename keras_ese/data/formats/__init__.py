"""Readers for annotation formats, one per module.

Each module defines two functions:

- `find_label_files(directory)` returns the `LabelFile` objects of its format, for all splits, in a
  `DatasetDirectory`. The list is empty if the dataset is not in that format.
- `read_labels(label_files, directory, builder)` parses the label files of one split, and adds their
  images, classes and instances to a `DatasetBuilder`. It raises `DataError` for a malformed file.
"""
