"""Every call that is particular to Linux or to CPython's internals. Knows nothing of batches."""
