"""Which rank holds which elements of a tensor: meshes, placements, and the arithmetic of shards."""
