import os
import tempfile

import pytest

from benchmarks.local_ray import keep_ray_local
from tests.utils.models import VOCAB_LIMIT, make_tiny_model, make_tiny_tokenizer, save_checkpoint
from tests.utils.processes import get_python_path

# These must be set before this process or a child imports verl or Ray.
store_directory = tempfile.TemporaryDirectory()
os.environ |= {
    "VERL_PLATFORM": "cpu",
    "VERL_ENGINE_DEVICE": "cuda",  # verl does not register FSDP for the CPU
    "VERL_USE_EXTERNAL_MODULES": "tests.trainers.verl.cpu_platform",
    "FILE_STORE_DIRECTORY": store_directory.name,
    "PYTHONPATH": get_python_path(),
    "OMP_NUM_THREADS": "1",
    # transformers 5.27 fails to apply hub kernels to a model on the meta device, which verl builds
    # on all ranks but the first.
    "USE_HUB_KERNELS": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_worker_niceness": "0",  # the default priority starves workers on a busy machine
}
keep_ray_local()


@pytest.fixture(scope="session")
def policy():
    """Has no padding rows in its LM head, which would count in verl's logprobs but not ours."""
    return make_tiny_model(vocab_size=VOCAB_LIMIT)


@pytest.fixture(scope="session")
def checkpoint(policy, tmp_path_factory):
    return save_checkpoint(policy, tmp_path_factory.mktemp("checkpoint"), make_tiny_tokenizer())
