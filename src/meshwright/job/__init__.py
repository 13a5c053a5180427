"""The processes of a job, real or simulated, and the `ProcessMesh` that joins a mesh to them."""
