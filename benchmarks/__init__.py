"""Speed, memory and accuracy measurements: `python -m benchmarks --help`."""

import os

# A benchmark must neither start from the user's cached draft models nor overwrite them.
os.environ["ROLLOUT_DRAFT_CACHE"] = "none"
