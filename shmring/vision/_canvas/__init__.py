"""One sample while it is transformed, and the operations on its pixels."""
