"""Executors run the engine cores: in this process, in worker processes or in a trainer's ranks."""
