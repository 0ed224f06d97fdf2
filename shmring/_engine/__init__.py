"""Has workers fill the ring's slots, and hands the batches out in order. Start at `engine.py`."""
