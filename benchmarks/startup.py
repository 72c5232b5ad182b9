"""Times a new process from its launch to its first token. As a script, this is that process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.engines import BenchmarkModel, start_engine
from benchmarks.results import Result

LAUNCH_NOTES = {"startup-cold": "empty Triton cache", "startup-warm": "the same model again"}


def measure_startup(shape_directory: Path, overrides: dict[str, Any]) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        report_path = Path(temporary_directory, "report.json")
        arguments = [str(shape_directory.resolve()), json.dumps(overrides), str(report_path)]
        for name, note in LAUNCH_NOTES.items():
            launch_time = time.time()
            subprocess.run(
                [sys.executable, "-m", __name__, *arguments],
                cwd=Path(__file__).parents[1],
                env=os.environ | {"TRITON_CACHE_DIR": str(Path(temporary_directory, "triton"))},
                check=True,
            )
            report = json.loads(report_path.read_text(encoding="utf-8"))
            yield Result(
                name=name,
                value=report["first_token_time"] - launch_time,
                unit="s",
                details={"imports": report["import_time"] - launch_time, **report["phases"]},
                note=f"{note}, random weights",
            )


def _generate_first_token(shape_directory: str, overrides_json: str, report_path: str) -> None:
    import_time = time.time()
    model = BenchmarkModel(path=shape_directory, random_weights=True)
    with start_engine(model, json.loads(overrides_json)) as engine:
        ready_time = time.time()
        engine.generate(
            input_ids=list(range(100)), sampling_params={"max_new_tokens": 1}, return_logprob=True
        )
        first_token_time = time.time()
        phases = {
            name: value for name, value in engine.timings.items() if name.startswith("start_")
        }
    phases["first_request"] = first_token_time - ready_time
    report = {"import_time": import_time, "first_token_time": first_token_time, "phases": phases}
    Path(report_path).write_text(json.dumps(report), encoding="utf-8")


if __name__ == "__main__":
    _generate_first_token(*sys.argv[1:])
