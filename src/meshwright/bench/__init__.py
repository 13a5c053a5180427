"""`meshwright bench` times our runs beside stock PyTorch's, in the same processes and in turns.

A lane is a layout, such as ZeRO-3. A contender is one way to run it, such as static mode.
"""
