import os

import torch

# Without a GPU, the kernels run in Triton's interpreter. Select it before Triton is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Tests and their subprocesses must neither read nor write the user's cached files.
os.environ["ROLLOUT_DRAFT_CACHE"] = "none"
os.environ["ROLLOUT_TUNING_CACHE"] = "none"
