"""Halves the start of the many processes that the tests run.

Keras and TensorFlow import these libraries wherever they are installed, and the package needs none.
A test names those that its processes need in `NEEDED_LIBRARIES`.
"""

import atexit
import gc
import os
import sys

needed = os.environ.get("NEEDED_LIBRARIES", "").split()
sys.modules.update(dict.fromkeys({"jax", "pandas", "scipy", "sklearn"}.difference(needed)))
gc.set_threshold(100_000)
atexit.register(gc.freeze)
