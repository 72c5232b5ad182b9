import os

import pytest

pytest.register_assert_rewrite("tests.trainers.trl.training")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["CI"] = "1"  # TRL sends no telemetry if this is set
