"""The Program, which is what one rank does in one step, and the schedules of pipelines."""
