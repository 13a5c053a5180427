"""The keys of a run: how they are declared, their sections, and the files that hold them."""
