"""Communication between the ranks of an engine: collectives, control messages and errors."""
