"""The `meshwright` command, one file for each subcommand: arguments in, text out."""
