"""The decoder that all model families share, and the definition of each family."""
