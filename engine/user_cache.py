"""The default location of the files that outlive an engine."""

import os
from pathlib import Path


def get_user_cache_directory() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(user_cache), "rollout-engine")
