"""Decompositions: operations written with simpler ones, so that few operations need a rule."""
