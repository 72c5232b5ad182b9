import pytest

from tests.utils.peer_process import PeerProcess


@pytest.fixture(scope="package")
def peers():
    """Two processes that all tests share, since each takes seconds to start.

    Different host ids let NCCL connect them on one GPU.
    """
    processes = [
        PeerProcess(
            NCCL_HOSTID=f"peer-{index}",
            NCCL_SOCKET_IFNAME="lo",
            PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True",
        )
        for index in range(2)
    ]
    yield processes
    for process in processes:
        process.kill()


@pytest.fixture
def make_peer():
    """A factory of processes with extra environment variables, which are killed after the test."""
    processes = []

    def start_peer(**variables):
        processes.append(PeerProcess(**variables))
        return processes[-1]

    yield start_peer
    for process in processes:
        process.kill()
