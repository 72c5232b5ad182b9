"""Generates with the package installed in `sys.argv[1]`, and checks each module's origin."""

import sys
from pathlib import Path

from rollout import Engine

with Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    response = engine.rollout([chat], max_new_tokens=16, temperature=0.0).texts[0]
if "Paris" not in response:
    sys.exit(f"Expected 'Paris' in the response, but got {response!r}")

site_directory = Path(sys.argv[1]).resolve()
for name, module in list(sys.modules.items()):
    if name.split(".")[0] != "rollout" or not module.__file__:
        continue
    if site_directory not in Path(module.__file__).resolve().parents:
        sys.exit(f"{name} was imported from {module.__file__}, outside {site_directory}")
print(f"The installed wheel generated: {response}")
