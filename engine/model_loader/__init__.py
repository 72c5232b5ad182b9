"""Reads checkpoints, validates named tensors and writes them into the weight table."""
