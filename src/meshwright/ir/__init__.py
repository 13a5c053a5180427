"""The intermediate representation: Graphs of nodes, each of which calls an operation on typed
values.
"""
