"""A rollout backend for verl that runs the engine inside verl's worker processes.

`plugin` registers the backend. Each replica (`replica`) starts one server actor (`server`), which
batches requests and sends them to the adapter (`adapter`) in each of the replica's workers.
"""

from rollout.trainers.support import TrainerCompatibility

BACKEND_NAME = "rollout_engine"
VERL = TrainerCompatibility("verl", tested_version="0.10.0")
