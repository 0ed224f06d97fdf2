"""Shared memory, semaphores, slots and leases. Knows nothing of datasets."""
