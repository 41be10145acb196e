"""Label images from a list of words, in any visual style, with no training data."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dop_rt.classifier import Classifier
    from dop_rt.config import Settings
    from dop_rt.data.labels import read_labels
    from dop_rt.errors import DopError
    from dop_rt.runtime.prediction import Prediction
    from dop_rt.runtime.search import SearchHit

__version__ = "0.3.0"
__all__ = ["Classifier", "DopError", "Prediction", "SearchHit", "Settings", "read_labels"]

_MODULE_BY_NAME = {
    "Classifier": "classifier",
    "DopError": "errors",
    "Prediction": "runtime.prediction",
    "SearchHit": "runtime.search",
    "Settings": "config",
    "read_labels": "data.labels",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that the command line starts without torch."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'dop_rt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dop_rt.{_MODULE_BY_NAME[name]}"), name)
