"""Data for fine-tuning: from rows of conversations to the tokens of each step.

`layouts.py` reads a row, `templates.py` finds what the assistant says in it, `examples.py` keeps
its tokens, and `packing.py` lays the examples of a step into rows.
"""
