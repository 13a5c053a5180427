"""The `meshwright` command. Its modules parse arguments and print, and do none of the work."""
