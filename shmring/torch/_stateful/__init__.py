"""`StatefulDataLoader`. Its states have torchdata's layout, so each loads the other's."""
