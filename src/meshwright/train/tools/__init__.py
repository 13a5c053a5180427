"""The work of the commands that need no job: `plan`, `prepare`, `export` and `sample`."""
