"""A stub of flash-attn, which OpenRLHF calls only to pack samples.

Every training process imports it, so it also applies the CPU patches.
"""

from tests.trainers.openrlhf.cpu_platform import patch_training_process

patch_training_process()
