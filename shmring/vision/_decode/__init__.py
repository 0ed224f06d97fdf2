"""From a file or its bytes to upright RGB pixels, and the cache of decoded images."""
