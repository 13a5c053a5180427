"""Gradient accumulation over batches of different shapes: `DistModel.accumulate`.

weighting      the arguments, and the weights that a caller gives
as_one_batch   the weighting that gives the loss of one batch with all the rows
probes         a batch with its rows repeated, and what its trace shows
checks         what the batches must have in common
sites          names for nodes that hold across the graphs of different shapes
row_sums       where a graph sums over rows, and what it does with the sums
rewrite        the graph in which a batch divides by the counts of all batches
"""
