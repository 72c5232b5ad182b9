"""The metrics of each training step, as a printed line and as a plot."""

from dataclasses import dataclass

from matplotlib.figure import Figure

from rollout import RolloutReport


@dataclass(frozen=True, kw_only=True)
class StepRecord:
    step: int
    reward: float
    rollout: RolloutReport
    sleep_wake_seconds: float
    logprob_gap: float

    def __str__(self) -> str:
        line = (
            f"step {self.step:3d}  reward {self.reward:.3f}  "
            f"rollout {self.rollout.tokens_per_second:7,.0f} tokens/s  "
            f"sleep and wake {self.sleep_wake_seconds:.3f} s  logprob gap {self.logprob_gap:.1e}"
        )
        if self.rollout.draft_checks:
            line += f"  acceptance length {self.rollout.tokens_per_check:.2f}"
        return line


def plot_history(history: list[StepRecord]) -> Figure:
    panels = {
        "Mean reward": [record.reward for record in history],
        "Rollout throughput (tokens/s)": [record.rollout.tokens_per_second for record in history],
        "Resume, update and release (s)": [record.sleep_wake_seconds for record in history],
        "Mean logprob gap, engine to trainer": [record.logprob_gap for record in history],
    }
    if any(record.rollout.draft_checks for record in history):
        panels["Acceptance length"] = [record.rollout.tokens_per_check for record in history]
    figure = Figure(figsize=(10, 6), layout="constrained")
    for index, (title, values) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(2, (len(panels) + 1) // 2, index, title=title, xlabel="step")
        axes.plot([record.step for record in history], values, marker=".")
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
    return figure
