"""What depends on the kind of device.

Other packages use the modules at this level, above all `Backend`. `cpu/` and `cuda/` hold the code
that serves one kind alone.
"""
