"""Every weight transport, into a rank in this process and into two workers."""

import json
import os
import pickle
import signal
import threading
import time
from pathlib import Path

import msgspec
import pytest
import torch
from safetensors.torch import save_file

from rollout import checksum
from rollout.weight_sync import Sender
from tests.utils.assertions import assert_matches
from tests.utils.models import LM_HEAD, NORM, make_tiny_model, save_checkpoint
from tests.utils.processes import get_open_files, read_line, start_python
from tests.utils.stepping import get_executor
from tests.utils.weight_transports import (
    WEIGHT_TRANSPORTS,
    broadcast_weights,
    make_loopback_store,
    open_broadcast_group,
    receive_weights,
)
from tests.utils.weight_updates import (
    QUERY_WEIGHT,
    assert_generation_raises,
    iter_then_disconnect,
)


@pytest.mark.parametrize("send_weights", WEIGHT_TRANSPORTS, ids=lambda send: send.__name__)
def test_each_update_makes_one_version(
    engine_per_rank_count, rank_count, send_weights, policy, other_policy, tmp_path
):
    first_version = int(assert_matches(engine_per_rank_count, policy).weight_version)
    send_weights(engine_per_rank_count, other_policy, rank_count, tmp_path / "first")
    assert assert_matches(engine_per_rank_count, other_policy).weight_version == str(
        first_version + 1
    )
    engine_per_rank_count.release_memory_occupation()
    with engine_per_rank_count.awake():
        send_weights(engine_per_rank_count, policy, rank_count, tmp_path / "second")
        assert assert_matches(engine_per_rank_count, policy).weight_version == str(
            first_version + 2
        )


def test_invalid_list_changes_nothing_and_failed_iterator_blocks_generation(
    engine_per_rank_count, policy, other_policy
):
    named_tensors = list(other_policy.named_parameters())
    version = engine_per_rank_count.weight_version
    with pytest.raises(ValueError, match="shape"):
        engine_per_rank_count.update_weights_from_tensor([*named_tensors, (NORM, torch.ones(1))])
    assert_matches(engine_per_rank_count, policy)
    with pytest.raises(ConnectionError):
        engine_per_rank_count.update_weights_from_tensor(
            iter_then_disconnect(named_tensors[:10]), weight_version="partial"
        )
    assert_generation_raises(engine_per_rank_count)
    assert engine_per_rank_count.weight_version == version
    engine_per_rank_count.update_weights_from_tensor(named_tensors, weight_version="complete")
    assert assert_matches(engine_per_rank_count, other_policy).weight_version == "complete"


def test_nan_in_one_shard_fails_the_update_on_every_rank(engine_per_rank_count, other_policy):
    weights = {name: weight.clone() for name, weight in other_policy.named_parameters()}
    weights[QUERY_WEIGHT][-1, 0] = torch.nan
    with pytest.raises(ValueError, match=f"{QUERY_WEIGHT}.*NaN"):
        engine_per_rank_count.update_weights_from_tensor(weights)
    assert_generation_raises(engine_per_rank_count)


def test_fused_projections_are_split(engine_per_rank_count, other_policy):
    weights = other_policy.state_dict()
    for module, parts in {"self_attn": ["q", "k", "v"], "mlp": ["gate", "up"]}.items():
        prefix = f"model.layers.0.{module}"
        fused_name = "qkv" if module == "self_attn" else "gate_up"
        part_weights = [weights.pop(f"{prefix}.{part}_proj.weight") for part in parts]
        weights[f"{prefix}.{fused_name}_proj.weight"] = torch.cat(part_weights)
    with pytest.raises(ValueError, match=r"qkv_proj.*\(256, 128\)"):
        engine_per_rank_count.update_weights_from_tensor(
            {"model.layers.0.self_attn.qkv_proj.weight": torch.ones(384, 128)}
        )
    engine_per_rank_count.update_weights_from_tensor(weights)
    assert_matches(engine_per_rank_count, other_policy)


def test_incomplete_checkpoint_leaves_the_served_weights(
    engine_per_rank_count, policy, other_policy, tmp_path
):
    with pytest.raises(ValueError, match=r"model\.safetensors"):
        engine_per_rank_count.update_weights_from_disk(tmp_path)
    weights = {QUERY_WEIGHT: other_policy.state_dict()[QUERY_WEIGHT]}
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="lacks"):
        engine_per_rank_count.update_weights_from_disk(tmp_path)

    directory = save_checkpoint(other_policy, tmp_path / "sharded", max_shard_size="200KB")
    last_shard = max(directory.glob("*.safetensors"))
    last_shard.unlink()
    with pytest.raises(ValueError, match=last_shard.name):
        engine_per_rank_count.update_weights_from_disk(directory)
    assert_matches(engine_per_rank_count, policy)


@pytest.mark.parametrize(
    "override", [{"rope_theta": 500.0}, {"num_hidden_layers": 1}, {"tie_word_embeddings": True}]
)
def test_model_with_another_config_is_rejected_before_any_write(
    engine_per_rank_count, policy, override, tmp_path
):
    (field,) = override
    model = make_tiny_model(seed=1, **override)
    with pytest.raises(ValueError, match=field), engine_per_rank_count.awake(model):
        pass
    with pytest.raises(ValueError, match=field):
        engine_per_rank_count.update_weights_from_tensor(model)
    with pytest.raises(ValueError, match=field):
        engine_per_rank_count.update_weights_from_disk(save_checkpoint(model, tmp_path))
    assert_matches(engine_per_rank_count, policy)


def test_config_that_changes_after_an_accepted_update_is_rejected(engine):
    model = make_tiny_model(seed=1)
    engine.update_weights_from_tensor(model)
    model.config.rope_parameters["rope_theta"] = 500.0
    with pytest.raises(ValueError, match="rope_theta"):
        engine.update_weights_from_tensor(model)


def test_full_update_that_changes_nothing_logs_a_warning(
    engine_per_rank_count, other_policy, caplog
):
    warnings = []
    for model in (other_policy, other_policy, make_tiny_model(seed=2)):
        caplog.clear()
        with engine_per_rank_count.awake(model):
            warnings.append("changes nothing" in caplog.text)
    assert warnings == [False, True, False]


@pytest.mark.parametrize("verify", [False, True])
def test_exhausted_iterator_is_not_an_update(make_engine, other_policy, verify):
    engine = make_engine(enable_weights_cpu_backup=True)
    weights = iter(other_policy.state_dict().items())
    with engine.awake(weights, weight_version="first", verify=verify):
        pass
    for empty_source, message in ((weights, "exhausted"), ({}, "no weights")):
        with (
            pytest.raises(ValueError, match=message),
            engine.awake(empty_source, weight_version="second", verify=verify),
        ):
            pass
    assert engine.weight_version == "first"


def test_sharded_weights_are_read_back_in_full(engine_per_rank_count, policy):
    weights = policy.state_dict()
    for name in (LM_HEAD, NORM, "model.layers.0.mlp.down_proj.weight"):
        assert engine_per_rank_count.get_weights_by_name(name, 70) == weights[name][:70].tolist()
    expected = {
        name: checksum(weight, engine_per_rank_count.dtype) for name, weight in weights.items()
    }
    assert engine_per_rank_count.weight_checksums() == expected


def test_silent_trainer_times_out_and_a_new_group_replaces_it(
    engine_per_rank_count, rank_count, policy, other_policy
):
    weights = other_policy.state_dict()
    store = make_loopback_store(1 + rank_count)
    start_time = time.monotonic()
    with pytest.raises(RuntimeError, match="joining"):
        engine_per_rank_count.init_weights_update_group(
            "127.0.0.1", store.port, 1, 1 + rank_count, "weights", "gloo", timeout=1
        )
    with (
        open_broadcast_group(engine_per_rank_count, rank_count, 2),
        pytest.raises(RuntimeError, match="receiving"),
    ):
        receive_weights(engine_per_rank_count, weights)
    assert time.monotonic() - start_time < 15
    assert_matches(engine_per_rank_count, policy)

    with open_broadcast_group(engine_per_rank_count, rank_count) as group:
        with pytest.raises(ValueError, match="no weight named"):
            broadcast_weights(engine_per_rank_count, group, {"unknown": torch.ones(3)})
        broadcast_weights(engine_per_rank_count, group, weights, True)
    assert_matches(engine_per_rank_count, other_policy)
    engine_per_rank_count.destroy_weights_update_group("weights")
    with pytest.raises(ValueError, match="group_name"):
        receive_weights(engine_per_rank_count, weights)


def test_pickled_code_and_out_of_range_offsets_are_rejected(
    engine_per_rank_count, rank_count, policy, tmp_path
):
    class CreatesFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "marker",)

    with pytest.raises(ValueError, match="not in the allowlist"):
        engine_per_rank_count.update_weights_from_tensor([pickle.dumps(CreatesFile())] * rank_count)
    with Sender("cpu", 1024) as sender, pytest.raises(ValueError, match="outside"):
        (entry,) = next(sender.pack([(NORM, torch.ones(128))]))
        entries = [msgspec.structs.replace(entry, offset=1000)]
        engine_per_rank_count.update_weights_from_buffer(sender.handle, entries)
    assert not (tmp_path / "marker").exists()
    assert_matches(engine_per_rank_count, policy)


def test_external_sender_waits_for_the_slowest_rank(two_workers, other_policy, tmp_path):
    slow_pid = two_workers.worker_pids[1]
    directory = save_checkpoint(other_policy, tmp_path)
    with start_python("-m", "tests.programs.sender", directory, "cpu") as sender:
        while line := read_line(sender):
            os.kill(slow_pid, signal.SIGSTOP)
            threading.Timer(0.2, os.kill, (slow_pid, signal.SIGCONT)).start()
            two_workers.update_weights_from_buffer(*json.loads(line))
            print(file=sender.stdin, flush=True)
    expected = {
        name: checksum(weight, torch.float32) for name, weight in other_policy.named_parameters()
    }
    assert two_workers.weight_checksums() == expected


def test_many_small_tensors_need_few_messages(two_workers, monkeypatch):
    worker_pool = get_executor(two_workers).worker_pool
    send_command = worker_pool.send_command
    sent_commands = []

    def record_command(command, *arguments, **keywords):
        sent_commands.append(command)
        return send_command(command, *arguments, **keywords)

    monkeypatch.setattr(worker_pool, "send_command", record_command)
    two_workers.update_weights_from_tensor([(NORM, torch.ones(128))] * 2000)
    assert 0 < len(sent_commands) < 20


def test_failed_and_successful_updates_leak_no_descriptor_or_mapping(two_workers, policy):
    def count_resources():
        counts = [sum(1 for path in get_open_files(os.getpid()) if "memfd:rollout" in path)]
        for pid in two_workers.worker_pids:
            counts.append(len(get_open_files(pid)))
            counts.append(Path(f"/proc/{pid}/maps").read_text().count("memfd:rollout"))
        return counts

    initial_counts = count_resources()
    for _ in range(5):
        with pytest.raises(ValueError, match="shape"):
            two_workers.update_weights_from_tensor(
                iter([*policy.named_parameters(), (NORM, torch.ones(1))])
            )
        two_workers.update_weights_from_tensor(policy)
    assert count_resources() == initial_counts
