"""A checkpoint engine that reads files, replacing the NCCL one for a standalone replica."""

from pathlib import Path

from safetensors.torch import load_file
from verl.checkpoint_engine.base import CheckpointEngineRegistry, ColocatedCheckpointEngine


@CheckpointEngineRegistry.register("files")
class FileTransport(ColocatedCheckpointEngine):
    def __init__(self, bucket_size, directory):
        super().__init__(bucket_size)
        self.directory = Path(directory)

    async def receive_weights(self, global_steps=None):
        for name, tensor in load_file(self.directory / f"{global_steps}.safetensors").items():
            yield name, tensor
            tensor.zero_()  # real transports reuse their buffers
