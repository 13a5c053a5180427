"""The planner, which gives each value of a Graph a pipeline stage and a layout. The result is a
Plan.
"""
