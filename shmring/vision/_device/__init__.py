"""Transforms of a whole batch, on whichever device it is."""
