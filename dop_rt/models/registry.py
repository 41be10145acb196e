"""Look up a model's family. To add a family, define it in a new module and list it in `get_family`."""

from dop_rt.models.clip import CLIP
from dop_rt.models.family import ModelConfig, ModelFamily
from dop_rt.models.siglip import SIGLIP


def get_family(config: ModelConfig) -> ModelFamily:
    """Return the first family that matches `config`. CLIP matches every model, so it is the fallback."""
    return next(family for family in (SIGLIP, CLIP) if family.matches(config))
