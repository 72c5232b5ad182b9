"""Records a `torch.profiler` trace of the process that runs an engine core."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile


class Profiler:
    """Starts profiling when it is constructed. Any thread may stop it."""

    def __init__(self, output_directory: str, device: torch.device) -> None:
        timestamp = time.strftime("%Y%m%d-%H%M%S")
        self._path = Path(output_directory, f"{timestamp}-{os.getpid()}.trace.json.gz")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"output_dir: {error}") from None
        activities = [ProfilerActivity.CPU]
        if device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        # Steps may run on another thread than the one that starts the profiler.
        config = torch.profiler._ExperimentalConfig(profile_all_threads=True)
        self._profile = profile(activities=activities, experimental_config=config)
        # Torch requires that the thread that starts a profiler also stops it.
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._executor.submit(self._profile.start).result()

    def stop_and_export(self) -> str:
        """Stop profiling, write the Chrome trace, and return its path."""
        with self._executor:
            self._executor.submit(self._profile.stop).result()
        self._profile.export_chrome_trace(str(self._path))
        return str(self._path)
