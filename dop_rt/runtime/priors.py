"""A backbone's priors: its default style tokens and multi-label background, learned once from common nouns."""

from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load, save

from dop_rt.bundle.artifact_cache import ArtifactCache
from dop_rt.config import BACKBONES, Label, TdlConfig
from dop_rt.method.multi_label import BackgroundModel
from dop_rt.method.nouns import NOUNS
from dop_rt.method.prompt_ensemble import build_prompt_ensemble
from dop_rt.method.prompts import PromptBuilder
from dop_rt.method.tdl import StyleTokens, learn_style_tokens
from dop_rt.models.registry import get_family
from dop_rt.runtime.model_runner import ModelRunner
from dop_rt.utils.cache import compute_digest

NOUN_LABELS = [Label(noun, (noun,), "a common noun") for noun in NOUNS]
_FILE_NAME = "lore.safetensors"  # part of the bundle format


class BackbonePriors(NamedTuple):
    styles: StyleTokens  # for the default `TdlConfig`
    background: BackgroundModel
    digest: str


def get_packaged_path(backbone_name: str) -> Path:
    """Return where the package keeps the priors of a named backbone."""
    return Path(__file__).parent.parent / "assets" / "priors" / f"{backbone_name}.safetensors"


def _is_packaged(artifacts: ArtifactCache) -> bool:
    name = artifacts.bundle.manifest.backbone
    return name in BACKBONES and get_packaged_path(name).exists()


def has_priors(artifacts: ArtifactCache) -> bool:
    """Return whether the package or the bundle has the priors, so that loading them needs no learning."""
    return _is_packaged(artifacts) or _FILE_NAME in artifacts.bundle.manifest.files


def learn_priors(artifacts: ArtifactCache, runner: ModelRunner) -> bytes:
    """Learn the priors, and return them serialized as safetensors."""
    text, templates = runner.get_encoders().text, get_family(artifacts.config).templates
    prompt_builder = PromptBuilder(text.tokenizer)
    with runner.activate_text():
        styles = runner.retry_on_oom(
            text.tdl, lambda: learn_style_tokens(NOUN_LABELS, prompt_builder, text.tdl, runner.ops, TdlConfig())
        )
        embeddings = runner.retry_on_oom(
            text.inference, lambda: build_prompt_ensemble(NOUN_LABELS, templates, prompt_builder, text.inference)
        )
        tensors = styles._asdict() | BackgroundModel.fit(embeddings[:, 0].cpu()).to_tensors()
        return save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})


def load_priors(artifacts: ArtifactCache, runner: ModelRunner) -> BackbonePriors:
    """Load the priors from the package or the bundle. If neither has them, learn and cache them first."""

    def write_priors(path: Path) -> None:
        path.write_bytes(learn_priors(artifacts, runner))

    with runner.activate_text():
        if _is_packaged(artifacts):
            data = get_packaged_path(artifacts.bundle.manifest.backbone).read_bytes()
        else:
            data = artifacts.get_file(_FILE_NAME, write_priors).read_bytes()
        tensors = {name: tensor.to(runner.device) for name, tensor in load(data).items()}
    styles = StyleTokens(tensors.pop("tokens"), tensors.pop("features"))
    return BackbonePriors(styles, BackgroundModel(**tensors), compute_digest(data))
