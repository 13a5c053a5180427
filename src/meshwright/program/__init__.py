"""The Program: what one rank does in one step."""
