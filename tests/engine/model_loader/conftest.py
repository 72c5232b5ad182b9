import shutil

import pytest


@pytest.fixture
def checkpoint_copy(checkpoint, tmp_path):
    """A copy of `checkpoint` that the test may modify."""
    return shutil.copytree(checkpoint, tmp_path / "copy")


@pytest.fixture
def checkpoint_without_weights(checkpoint_copy):
    (checkpoint_copy / "model.safetensors").unlink()
    return checkpoint_copy
