"""Recording the ATen operations of a model that runs on fake tensors as the nodes of a Graph."""
