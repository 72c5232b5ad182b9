"""The `rollout` command-line interface."""
