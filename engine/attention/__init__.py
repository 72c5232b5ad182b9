"""Attention backends, and the host-side planning of their work."""
