"""The datasets, which join files, labels and steps and write the rows."""
