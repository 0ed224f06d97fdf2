"""How a batch lies in a slot: declared fields, collation, packing and unpacking."""
