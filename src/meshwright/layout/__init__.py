"""Where numbers live: meshes, placements, shard arithmetic, routes and the transport."""
