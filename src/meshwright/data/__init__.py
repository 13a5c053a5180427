"""Training data: from files on disk to the rows of each step. Nothing here knows of sharding.

A batch is a function of the seed and the step alone, so a run resumes on any mesh with no saved
loader state. `corpus` is the entry point for language models, and `features` for diffusion.
"""
