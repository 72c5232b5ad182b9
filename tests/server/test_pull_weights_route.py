"""/pull_weights, with version directories in the format that slime's source writes."""

import json
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import safetensors.numpy

from tests.utils.assertions import assert_has_weights
from tests.utils.http_server import post_json, start_http_server
from tests.utils.models import LM_HEAD, save_checkpoint

xxhash = pytest.importorskip("xxhash")
zstandard = pytest.importorskip("zstandard")

DELTA_FILE_NAME = "model-00000-of-00001.safetensors"


@pytest.fixture
def directories(tmp_path):
    return {"source_dir": tmp_path / "source", "local_checkpoint_dir": tmp_path / "local"}


@pytest.fixture
def client(served_engine, directories):
    with start_http_server(
        served_engine,
        pull_weights_source_dir=directories["source_dir"],
        pull_weights_local_dir=directories["local_checkpoint_dir"],
    ) as client:
        yield client


def pull_weights(client, directories, version):
    body = {name: str(path) for name, path in directories.items()}
    return client.post("/pull_weights", json=body | {"target_version": version})


def load_version(client, directories, version):
    response = pull_weights(client, directories, version)
    assert response.status_code == 200, response.text
    model_path = str(directories["local_checkpoint_dir"])
    post_json(client, "/update_weights_from_disk", model_path=model_path)


def publish_delta(directories, version, old_model, new_model, encoding="xor"):
    """Each encoding is tested with one of the checksum formats."""
    checksum_format = "xxh3-128" if encoding == "xor" else "adler32"
    differences = {}
    checksums = {}
    for name, weight in new_model.state_dict().items():
        new_bytes = weight.numpy().flatten().view(np.uint8)
        old_bytes = old_model.state_dict()[name].numpy().flatten().view(np.uint8)
        if encoding == "xor":
            difference = (new_bytes ^ old_bytes).tobytes()
            checksums[name] = xxhash.xxh3_128(new_bytes).hexdigest()
        else:
            (indices,) = np.nonzero(new_bytes != old_bytes)
            header = np.array([len(indices), *indices], "<u4")
            difference = header.tobytes() + new_bytes[indices].tobytes()
            checksums[name] = f"{zlib.adler32(new_bytes):08x}"
        differences[name] = np.frombuffer(zstandard.compress(difference), np.uint8)
    directory = directories["source_dir"] / f"weight_v{version:06d}"
    directory.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(differences, directory / DELTA_FILE_NAME, checksums)
    metadata = {
        "version": f"{version:06d}",
        "base_version": f"{version - 1:06d}",
        "delta_encoding": encoding,
        "compression_format": "zstd",
        "checksum_format": checksum_format,
    }
    index = {"metadata": metadata, "weight_map": dict.fromkeys(differences, DELTA_FILE_NAME)}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    return directory / DELTA_FILE_NAME


@pytest.mark.parametrize("encoding", ["xor", "overwrite"])
def test_each_delta_is_applied_once(
    client, directories, served_engine, policy, other_policy, encoding
):
    assert pull_weights(client, directories, 0).status_code == 200
    publish_delta(directories, 1, policy, other_policy, encoding)
    publish_delta(directories, 2, other_policy, policy, encoding)
    publish_delta(directories, 3, policy, other_policy, encoding)
    # Another server repeats version 1, version 2 is skipped, and a new run starts from version 0.
    for version, model in [(1, other_policy), (1, other_policy), (3, other_policy), (0, policy)]:
        load_version(client, directories, version)
        assert_has_weights(served_engine, model)


def test_later_run_replaces_a_whole_checkpoint_of_the_same_version(
    client, directories, served_engine, policy, other_policy
):
    version_directory = directories["source_dir"] / "weight_v000001"
    for model in (other_policy, policy):
        save_checkpoint(model, version_directory)
        load_version(client, directories, 1)
        assert_has_weights(served_engine, model)
        shutil.rmtree(version_directory)


def test_pull_recovers_from_a_delta_with_the_wrong_base(
    client, directories, served_engine, policy, other_policy
):
    publish_delta(directories, 1, other_policy, other_policy)
    assert "checksum" in pull_weights(client, directories, 1).json()["message"]
    assert "weight_v000002" in pull_weights(client, directories, 2).json()["message"]
    publish_delta(directories, 1, policy, other_policy)
    load_version(client, directories, 1)
    assert_has_weights(served_engine, other_policy)


@pytest.mark.parametrize(
    ("damage", "message"),
    [("checksum", "checksum"), ("omitted", "lacks"), ("oversized", "decompresses to more than")],
)
def test_checkpoint_cannot_be_loaded_after_a_damaged_delta(
    client, directories, served_engine, policy, other_policy, damage, message
):
    load_version(client, directories, 0)
    path = publish_delta(directories, 1, policy, other_policy)
    with safetensors.safe_open(path, "numpy") as file:
        checksums = file.metadata()
    differences = safetensors.numpy.load_file(path)
    if damage == "checksum":
        checksums[LM_HEAD] = "0"
    elif damage == "omitted":
        del differences[LM_HEAD]
    else:
        differences[LM_HEAD] = np.frombuffer(zstandard.compress(bytes(1 << 24)), np.uint8)
    safetensors.numpy.save_file(differences, path, checksums)
    assert message in pull_weights(client, directories, 1).json()["message"]
    body = {"model_path": str(directories["local_checkpoint_dir"])}
    assert client.post("/update_weights_from_disk", json=body).status_code == 400
    assert_has_weights(served_engine, policy)


def test_missing_delta_file_fails_the_pull_and_keeps_the_previous_version(
    client, directories, served_engine, policy, other_policy
):
    publish_delta(directories, 1, policy, other_policy)
    assert pull_weights(client, directories, 1).status_code == 200
    publish_delta(directories, 2, other_policy, policy).unlink()
    assert DELTA_FILE_NAME in pull_weights(client, directories, 2).json()["message"]
    model_path = str(directories["local_checkpoint_dir"])
    post_json(client, "/update_weights_from_disk", model_path=model_path)
    assert_has_weights(served_engine, other_policy)


def test_delta_is_not_applied_to_the_version_of_an_earlier_run(
    client, directories, served_engine, policy, other_policy
):
    publish_delta(directories, 1, policy, other_policy)
    assert pull_weights(client, directories, 1).status_code == 200
    publish_delta(directories, 1, policy, policy)
    publish_delta(directories, 2, policy, other_policy)
    load_version(client, directories, 2)
    assert_has_weights(served_engine, other_policy)


def test_pull_waits_for_a_load_of_the_local_checkpoint(
    client, directories, served_engine, policy, other_policy, monkeypatch
):
    publish_delta(directories, 1, policy, other_policy)
    update_weights = served_engine.update_weights_from_disk
    pulls = []

    def pull_and_update_weights(*arguments, **keywords):
        pulls.append(pool.submit(pull_weights, client, directories, 1))
        wait(pulls, timeout=0.3)
        return update_weights(*arguments, **keywords)

    monkeypatch.setattr(served_engine, "update_weights_from_disk", pull_and_update_weights)
    with ThreadPoolExecutor() as pool:
        load_version(client, directories, 0)
    assert_has_weights(served_engine, policy)
    assert pulls[0].result().status_code == 200


def test_pull_changes_only_the_directory_that_the_operator_provides(http, client, directories):
    local_directory = directories["local_checkpoint_dir"]
    assert "--pull-weights-local-dir" in pull_weights(http, directories, 0).json()["message"]
    for name, flag in [("local_checkpoint_dir", "local-dir"), ("source_dir", "source-dir")]:
        other_directories = directories | {name: local_directory.parent}
        assert flag in pull_weights(client, other_directories, 0).json()["message"]
    assert not local_directory.exists()

    local_directory.mkdir()
    (local_directory / "notes.txt").touch()
    assert "must be empty" in pull_weights(client, directories, 0).json()["message"]
    assert [path.name for path in local_directory.iterdir()] == ["notes.txt"]
