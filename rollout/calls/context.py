"""The parts of an engine that a generation call uses."""

from dataclasses import dataclass

from rollout.calls.runner import CallRunner
from rollout.engine_loop import EngineLoop
from rollout.input_processor import InputProcessor
from rollout.output_processor import OutputProcessor
from rollout.sample_factory import SampleFactory


@dataclass(frozen=True, kw_only=True)
class CallContext:
    engine_loop: EngineLoop
    call_runner: CallRunner
    input_processor: InputProcessor
    sample_factory: SampleFactory
    output_processor: OutputProcessor
