"""One dataset for each kind of file."""
