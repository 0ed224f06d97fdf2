"""Keeps a loader's position in step with Lightning, accelerate or torchdata. See `driver.py`.

They keep their own count of epochs and steps, fetch ahead, and tell a loader little of either.
`_compat/` reads those counts, and the followers here move the loader to match.
"""
