"""RingLoader: its options, its orders, what its workers do, and its saved state."""
