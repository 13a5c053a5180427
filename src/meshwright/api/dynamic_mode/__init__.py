"""`distribute(mode="dynamic")`: the model's own code runs eagerly, on distributed tensors."""
