"""Baselines in plain PyTorch on open_clip, and the benchmarks that compare dop-rt with them."""

import os

# The libraries read these variables when they are first imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")
