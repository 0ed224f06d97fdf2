"""Turns a ready slot into the batch that the user gets: on the host, page-locked, or on a GPU."""
