"""The Program, which is what one rank does in one step, and the pipeline schedules that order it."""
