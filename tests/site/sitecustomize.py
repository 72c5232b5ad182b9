"""Runs at the start of each Python process of the tests: `./run` puts it on PYTHONPATH."""

import atexit
import gc

# Importing torch and transformers triggers several full collections, which free nothing and take
# about a sixth of the import time. The tests start hundreds of processes.
FULL_COLLECTION_THRESHOLD = 200

gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_THRESHOLD)
# The collections at exit take about a second in a process that has imported a trainer.
atexit.register(gc.freeze)
