"""Selects the requests and tokens of each batch. The scheduler holds no tensors."""
