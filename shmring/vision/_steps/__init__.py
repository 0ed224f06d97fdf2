"""The transforms that users list, and the chain that runs them."""
