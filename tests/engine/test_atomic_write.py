"""An atomic write leaves the old file or the complete new one, and no temporary file."""

import pytest

from rollout.engine.atomic_write import write_atomically


@pytest.fixture
def path(tmp_path):
    """The output file. Teardown checks that its directory holds nothing else."""
    path = tmp_path / "output.txt"
    yield path
    assert list(tmp_path.iterdir()) == [path]


def test_file_is_replaced_only_when_block_ends(path):
    path.write_text("old")
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert path.read_text() == "old"
    assert path.read_text() == "new"


def test_error_in_block_keeps_old_file(path):
    path.write_text("old")
    with pytest.raises(RuntimeError, match="failed"), write_atomically(path) as temporary_path:
        temporary_path.write_text("partial")
        raise RuntimeError("failed")
    assert path.read_text() == "old"


def test_new_file_is_created_without_overwrite(path):
    with write_atomically(path, overwrite=False) as temporary_path:
        temporary_path.write_text("new")
    assert path.read_text() == "new"


def test_file_that_appears_during_write_is_kept_without_overwrite(path):
    with pytest.raises(FileExistsError), write_atomically(path, overwrite=False) as temporary_path:
        temporary_path.write_text("new")
        path.write_text("other")
    assert path.read_text() == "other"
