"""Pretraining without a GPU: from stored teacher features, and from boxes in place of outlines."""
