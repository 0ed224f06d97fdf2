"""One module per command, each with its help, `add_arguments` and `run`."""
