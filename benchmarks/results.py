"""Prints each result beside the baselines' figures, and saves all results as JSON."""

import json
import tomllib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

THROUGHPUT_UNIT = "tokens/s"

Baselines = dict[str, float]  # by engine name


@dataclass(frozen=True, kw_only=True)
class Result:
    name: str
    value: float
    unit: str
    details: dict[str, float]
    note: str = ""


def load_baselines() -> dict[str, Baselines]:
    """Return the recorded figures by benchmark name."""
    return tomllib.loads(Path(__file__).with_name("baselines.toml").read_text(encoding="utf-8"))


def compute_speedup(value: float, unit: str, baselines: Baselines) -> float:
    """Return the speedup over the fastest baseline."""
    if unit == THROUGHPUT_UNIT:
        return value / max(baselines.values())
    return min(baselines.values()) / value


def format_result(result: Result, baselines: Baselines | None = None) -> str:
    columns = [f"{result.name:<20}{_format_number(result.value):>8} {result.unit:<8}"]
    if baselines:
        speedup = compute_speedup(result.value, result.unit, baselines)
        columns.append(f"{_format_numbers(baselines)}, {speedup:.2f}x the faster baseline")
    columns += [_format_numbers(result.details), result.note]
    return " | ".join(filter(None, columns))


class ResultLog:
    """Reports each result at once, so that an interrupted run keeps what it has measured."""

    def __init__(self, settings: dict[str, Any], json_path: Path | None) -> None:
        self._settings = settings
        self._json_path = json_path
        self._baselines = load_baselines()
        self._entries: list[dict[str, Any]] = []

    def add_result(self, result: Result, is_comparable: bool) -> None:
        """`is_comparable` says whether the baselines were timed on the same model."""
        baselines = self._baselines.get(result.name) if is_comparable else None
        print(format_result(result, baselines), flush=True)
        self._entries.append(asdict(result) | ({"baselines": baselines} if baselines else {}))
        if self._json_path is not None:
            document = {"settings": self._settings, "results": self._entries}
            text = json.dumps(document, indent=2, default=str) + "\n"
            self._json_path.write_text(text, encoding="utf-8")


def _format_numbers(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {_format_number(value)}" for name, value in values.items())


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.4g}"
