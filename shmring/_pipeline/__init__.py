"""The parts of Pipeline: requests in, batches through three stages, results out."""
