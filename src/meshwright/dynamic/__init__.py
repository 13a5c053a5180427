"""Dynamic mode: distributed tensors that compute eagerly, one operation at a time.

Every rank runs the same Python code on tensors of global shapes, so control flow, autograd and
optimizers behave as on one device.

    tensors, shards, placements   the tensor type (`layout_of`, `mesh_of`, `wrap`) and its state
    dispatch, steps, ...          what an operation does with distributed operands
    marks, local, layers, ...     the semi-automatic calls
    weights, boundaries, tracing  the parts of `distribute(mode="dynamic")`
"""
