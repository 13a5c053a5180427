"""The planner, which makes a Plan: a pipeline stage and a layout for each value of a Graph."""
