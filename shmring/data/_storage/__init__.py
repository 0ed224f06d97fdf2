"""Local and remote files that are read by offset, and their indexes."""
