"""The processes of a run on this machine: starting them, stopping them, and noticing a stall."""
