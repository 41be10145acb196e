"""Compare the `paper` preset with `ReferenceDop` in float64, where rounding cannot flip AdamW's first step."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from benchmarks.reference_dop import ReferenceDop
from dop_kernels import TORCH_OPS
from dop_rt.bundle.artifact_cache import EncoderArtifacts
from dop_rt.config import PRESETS
from dop_rt.data.labels import validate_labels
from dop_rt.data.request import ImageRequest
from dop_rt.engines.base import ExecutionTarget
from dop_rt.method.cascade import DopCascade, build_stages
from dop_rt.method.head import ClassificationHead
from dop_rt.method.prompts import CLASS_PROMPT, PromptBuilder, sample_style_words
from dop_rt.method.state import LabelEmbeddings
from dop_rt.method.tdl import compute_tdl_loss, initialize_style_tokens, learn_style_tokens
from dop_rt.method.text_encoder import TextEncoder
from dop_rt.method.vdl import compute_entropy_gradient, refine_tokens
from dop_rt.runtime.refiner import Refiner
from tests.helpers import LABELS

SETTINGS = replace(PRESETS["paper"], styles=4)
CPU = torch.device("cpu")


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-7, rtol=1e-6)


@pytest.fixture(scope="module")
def fp64_clip(backbone_and_reference):
    _, reference_model = backbone_and_reference
    return replace(reference_model, model=copy.deepcopy(reference_model.model).double())


@pytest.fixture(scope="module", params=[10_000, 1], ids=["single_pass", "recomputed"])
def text_encoders(backbone_and_reference, fp64_clip, request):
    """A float64 test double of a backbone's text encoders. The parameter is the encoder's token budget."""
    backbone, _ = backbone_and_reference
    tower = EncoderArtifacts(backbone.artifacts, "text").build_tower(CPU).double()
    encoder = TextEncoder(fp64_clip.token_embedding.weight, tower, request.param)
    return SimpleNamespace(vdl=encoder, tokenizer=backbone.artifacts.tokenizer, target=ExecutionTarget(CPU, "fp32"))


@pytest.fixture(scope="module")
def reference_dop(fp64_clip):
    reference = ReferenceDop(fp64_clip, LABELS, sample_style_words(SETTINGS.styles, 0))
    reference.learn_style_tokens()
    return reference


@pytest.fixture(scope="module")
def style_tokens(text_encoders):
    prompt_builder = PromptBuilder(text_encoders.tokenizer)
    return learn_style_tokens(validate_labels(LABELS), prompt_builder, text_encoders.vdl, TORCH_OPS, SETTINGS)


@pytest.fixture(scope="module")
def view_features():
    """64 views for each of 3 images."""
    generator = torch.Generator().manual_seed(0)
    return F.normalize(torch.randn(3, 64, 32, dtype=torch.float64, generator=generator), dim=-1) / 8


def test_tdl_loss_and_gradient_match_reference(text_encoders, reference_dop):
    prompt_builder = PromptBuilder(text_encoders.tokenizer)
    tokens = initialize_style_tokens(SETTINGS, prompt_builder, text_encoders.vdl).requires_grad_()
    actual = compute_tdl_loss(tokens, validate_labels(LABELS), prompt_builder, text_encoders.vdl, SETTINGS)
    expected = reference_dop.compute_tdl_loss(tokens)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, tokens)[0], torch.autograd.grad(expected, tokens)[0])


def test_learned_style_tokens_match_reference(style_tokens, reference_dop):
    assert_close(style_tokens.tokens, reference_dop.tokens)
    assert_close(style_tokens.features, reference_dop.style_features)


def test_batched_vdl_matches_per_image_reference(
    backbone_and_reference, text_encoders, fp64_clip, style_tokens, reference_dop, view_features
):
    labels = validate_labels(LABELS)
    encoder, scale = text_encoders.vdl, fp64_clip.scale
    prompt_builder = PromptBuilder(text_encoders.tokenizer)
    prompts = prompt_builder.pack(prompt_builder.tokenize_labels(CLASS_PROMPT, labels, styled=True))
    zero_features = view_features.new_zeros(len(labels), 32)
    class_features = encoder(prompts, style_tokens.tokens)
    label_embeddings = LabelEmbeddings(labels, zero_features, zero_features, style_tokens, class_features)
    cascade = DopCascade(label_embeddings, SETTINGS, scale, TORCH_OPS)
    expected = [reference_dop.refine_token(views) for views in view_features]

    # Style selection and view selection.
    state = ClassificationHead(label_embeddings, SETTINGS, scale).compute_state(view_features[:, 0])
    assert state.style_indices.tolist() == [result.style_index for result in expected]
    confident_views = cascade.aggregate_views(state, view_features).confident_views
    expected_views = [
        views[result.confident_view_indices] for views, result in zip(view_features, expected, strict=True)
    ]
    assert_close(confident_views, torch.stack(expected_views))

    # The first step's loss and gradient, and the tokens after two steps.
    arguments = (
        style_tokens.tokens[state.style_indices],
        confident_views,
        zero_features,
        prompts,
        encoder,
        TORCH_OPS,
        scale,
    )
    loss, gradient = compute_entropy_gradient(*arguments)
    assert_close(loss, torch.stack([result.losses[0] for result in expected]))
    assert_close(gradient, torch.stack([result.gradients[0] for result in expected]))
    refined_tokens, _ = refine_tokens(*arguments, 2, SETTINGS.learning_rate)
    assert_close(refined_tokens, torch.stack([result.token for result in expected]))

    # The final scores, which must differ from those of the first pass.
    embedder = SimpleNamespace(
        runner=backbone_and_reference[0].runner,
        encoders=SimpleNamespace(text=text_encoders),
        embed_views=lambda _, view_range: view_features[:, view_range],
    )
    refiner = Refiner(embedder, cascade, build_stages(SETTINGS, 0))
    scores = refiner.refine_logits([ImageRequest() for _ in range(3)], state).softmax(-1)
    assert_close(scores, torch.stack([result.scores for result in expected]))
    assert (scores - state.logits.softmax(-1)).abs().max() > 1e-3
