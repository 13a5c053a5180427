"""From a Graph and its Plan to the Program of each rank: passes, partitioning and lowering."""
