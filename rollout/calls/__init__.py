"""The generation calls of `Engine`, each from its arguments to its result."""
