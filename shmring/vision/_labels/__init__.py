"""Finding image files, and reading lists, label files and annotations."""
