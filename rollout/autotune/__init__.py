"""Measures kernel configurations for `rollout tune`."""
