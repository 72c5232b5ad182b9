"""Compiles the grammars of constrained decoding, in a separate process."""
