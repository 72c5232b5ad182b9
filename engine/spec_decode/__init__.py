"""Speculative decoding: drafters, draft tree selection and online training."""
