"""The EAGLE drafter and its checkpoints."""
