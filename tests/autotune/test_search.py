"""The search and its file, with a timer that returns chosen times."""

import io
import json
from dataclasses import dataclass

import pytest
import torch
from msgspec import structs

from rollout.autotune.search import Trial, make_row_ranges, tune_workloads
from rollout.autotune.tuner import tune_and_save
from rollout.engine.device.tuning_cache import FORMAT_VERSION, TuningCache, TuningEnvironment
from rollout.kernels.tuned_configs import GemmEntry, GemmShape
from rollout.kernels.tuning import H100_PROFILE
from rollout.kernels.tuning_candidates import list_gemm_candidates

ENVIRONMENT = TuningEnvironment(
    format_version=FORMAT_VERSION,
    device_name="Test GPU/1",
    sm_count=132,
    triton_version="3.6.0",
    cuda_version="12.8",
)
SHAPE = GemmShape(dtype="bfloat16", N=2048, K=1536, is_swiglu=False)
OTHER_SHAPE = GemmShape(dtype="bfloat16", N=1024, K=1536, is_swiglu=False)
# By index in the list of candidates. The three fastest ones must be rejected.
CANDIDATE_SECONDS = [0.99, 0.1, 0.1, 0.1, 0.5]
WRONG_INDEX = 1
NAN_INDEX = 2
FAILING_INDEX = 3


def get_candidate_index(entry):
    return list_gemm_candidates(entry.shape, entry.max_row_count, H100_PROFILE).index(entry.choice)


@dataclass
class FakeWorkload:
    shape: GemmShape
    row_ranges = make_row_ranges([16, 32])

    def list_candidates(self, row_range):
        choices = list_gemm_candidates(self.shape, row_range.max_row_count, H100_PROFILE)
        return [
            GemmEntry(shape=self.shape, choice=choice, **row_range._asdict()) for choice in choices
        ]

    def allocate_inputs(self):
        return make_trial


def make_trial(row_count, entry):
    def compute_result():
        index = None if entry is None else get_candidate_index(entry)
        if index == FAILING_INDEX:
            raise RuntimeError("out of resource: shared memory\nmore lines")
        result = torch.ones(row_count)
        result[-1] = {WRONG_INDEX: 1.1, NAN_INDEX: torch.nan, None: 1}.get(index, 1.001)
        return result

    return Trial(row_count, entry, compute_result, launch_kernels=None)


def get_trial_seconds(trial):
    """At 32 rows, the best candidate's gain is within the noise."""
    if trial.entry is None:
        return 1.0 if trial.row_count == 16 else 0.505
    return CANDIDATE_SECONDS[get_candidate_index(trial.entry)]


def run_tuner(cache, shape, timer=get_trial_seconds):
    output = io.StringIO()
    tune_and_save([FakeWorkload(shape)], timer, 600, cache, output)
    return output.getvalue()


@pytest.fixture
def cache(tmp_path):
    return TuningCache(tmp_path / "tuning", ENVIRONMENT, H100_PROFILE)


def test_fastest_correct_candidate_is_saved_and_printed(cache):
    output = run_tuner(cache, SHAPE)
    [entry] = cache.read_configs().entries
    assert (entry.min_row_count, entry.max_row_count, get_candidate_index(entry)) == (1, 16, 4)
    assert list(cache.path.parent.iterdir()) == [cache.path]
    table_rows = [line.split() for line in output.splitlines()[2:4]]
    assert table_rows[0][:5] == ["1-16", "1000000.0", "500000.0", "2.00x", "small_m"]
    assert table_rows[1][-2:] == ["1.00x", "default"]
    for reason in ("relative error of 0.1", "relative error of nan", "shared memory\n"):
        assert reason in output


def test_tuning_replaces_only_the_entries_of_its_shapes(cache):
    run_tuner(cache, SHAPE)
    run_tuner(cache, OTHER_SHAPE)
    assert [entry.shape for entry in cache.read_configs().entries] == [SHAPE, OTHER_SHAPE]
    run_tuner(cache, SHAPE, timer=lambda trial: 1.0)
    assert [entry.shape for entry in cache.read_configs().entries] == [OTHER_SHAPE]


def test_candidates_are_skipped_after_the_time_budget():
    [results] = tune_workloads([FakeWorkload(SHAPE)], get_trial_seconds, budget_seconds=0)
    assert [(result.best_entry, result.skipped_count) for result in results] == [(None, 5)] * 2


def test_interrupted_tuning_keeps_the_file(cache):
    def interrupt(trial):
        raise KeyboardInterrupt

    run_tuner(cache, SHAPE)
    expected = cache.path.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        run_tuner(cache, SHAPE, timer=interrupt)
    assert cache.path.read_bytes() == expected


def replace_block_m(text):
    contents = json.loads(text)
    contents["configs"]["gemms"][0]["choice"]["config"][0] = 8
    return json.dumps(contents)


@pytest.mark.parametrize(
    ("damage_text", "expected_reason"),
    [
        (lambda text: text[:-20], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: "[1]", "Expected `object`"),
        (lambda text: text.replace('"3.6.0"', '"3.5.0"'), "triton_version is '3.5.0'"),
        (lambda text: text.replace("Test GPU", "Other GPU"), "device_name"),
        (lambda text: text.replace('"N":2048', '"N":0'), "not a valid entry"),
        (replace_block_m, "not a valid entry"),
    ],
)
def test_unusable_file_is_ignored_with_one_log_line(cache, caplog, damage_text, expected_reason):
    run_tuner(cache, SHAPE)
    cache.path.write_text(damage_text(cache.path.read_text()))
    assert cache.read_configs().entries == []
    [message] = caplog.messages
    assert expected_reason in message
    assert "\n" not in message


def test_missing_file_is_silent_and_other_format_is_named(cache, caplog):
    assert cache.read_configs().entries == []
    assert caplog.messages == []
    environment = structs.asdict(ENVIRONMENT) | {"format_version": FORMAT_VERSION + 1}
    cache.path.parent.mkdir()
    cache.path.write_text(json.dumps({"environment": environment, "configs": 3}))
    assert cache.read_configs().entries == []
    assert "format_version" in caplog.text
