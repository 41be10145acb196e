"""Opts out of the usage reports that dependencies send."""

import os


def disable_telemetry() -> None:
    """Set the opt-out variables. The libraries read them on import, so call this before a model is loaded."""
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")
