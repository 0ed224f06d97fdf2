"""Every use of another library's insides: one module for each library. See `releases.py`."""
