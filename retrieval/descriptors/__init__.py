"""Shape descriptors: from an outline to a fixed-length vector."""
