"""The parts of `shmring.tune`: one trial, the search over them, and what the user gets back."""
