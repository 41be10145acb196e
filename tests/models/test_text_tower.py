"""Compare prompt packing and the text tower with open_clip, on small models with random weights."""

import open_clip
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.random_models import TINY_CLIP_CONFIG
from dop_rt.bundle.calibration_data import make_text_inputs
from dop_rt.bundle.tokenizer_export import write_tokenizer
from dop_rt.method.prompts import PromptBuilder
from dop_rt.models.packing import get_max_row_length, pack_prompts
from dop_rt.models.text_tower import TextTower, is_supported
from dop_rt.models.tokenizer import Tokenizer

START_ID, END_ID = 49406, 49407
ARCHITECTURES = [
    "ViT-B-16-SigLIP",
    "ViT-SO400M-16-SigLIP-i18n-256",
    "MobileCLIP2-S0",
    "MobileCLIP2-B",
    "PE-Core-T-16-384",
    "ViT-L-14-CLIPA",
    "ViT-B-32-256",
    "ViT-H-14-worldwide",
]
prompt_strategy = st.lists(st.integers(1, 4), max_size=70).map(lambda ids: (START_ID, *ids, END_ID))


@pytest.fixture(scope="module")
def tokenizer_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    write_tokenizer({}, path)
    return path


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_text_tower_matches_open_clip(architecture, tokenizer_path):
    config = open_clip.get_model_config(architecture)
    assert is_supported(config)
    text_config = config["text_cfg"] | {"width": 32, "heads": 2, "layers": 2, "vocab_size": 49408, "eos_id": END_ID}
    torch.manual_seed(0)
    model = open_clip.CustomTextCLIP(32, TINY_CLIP_CONFIG["vision_cfg"], text_config).eval().requires_grad_(False)
    prompts = ["a dog", "a photo of a dog", "a photo of two grand pianos", "cat"]
    ids = open_clip.tokenize(prompts, text_config["context_length"])
    if text_config.get("tokenizer_kwargs", {}).get("strip_sep_token"):
        ids = ids.masked_fill(ids == END_ID, 0)
    weights = model.text.state_dict()
    inputs = make_text_inputs(prompts, Tokenizer(tokenizer_path, text_config), weights["token_embedding.weight"])
    actual = TextTower({"text_cfg": text_config}, weights)(*inputs)
    torch.testing.assert_close(actual.flatten(0, 1), model.encode_text(ids, normalize=True), atol=1e-5, rtol=0)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(prompt_strategy, min_size=1, max_size=30), st.sampled_from([1, 16]))
def test_packed_prompt_embeddings_match_open_clip(fp32_backbone, reference_model, prompts, multiple):
    packed = pack_prompts([[[prompt] for prompt in prompts]], None, multiple)
    padded_ids = torch.tensor([[*prompt, *[0] * (77 - len(prompt))] for prompt in prompts])
    assert packed.ids.shape[-1] <= get_max_row_length(77)
    actual = fp32_backbone.runner.get_encoders().text.inference(packed)[0]
    expected = reference_model.model.encode_text(padded_ids, normalize=True)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_pack_prompts_stores_shared_prefix_once():
    packed = pack_prompts([[[(START_ID, 1, 2, 3, label_id, END_ID)] for label_id in range(10, 20)]])
    assert packed.ids.numel() == 4 + 2 * 10


def test_synonym_embedding_is_normalized_mean(backbone_and_reference):
    backbone, reference = backbone_and_reference
    text_encoders = backbone.runner.get_encoders().text
    builder = PromptBuilder(text_encoders.tokenizer)
    synonyms = [[builder.tokenize_prompt("a {}.", word) for word in words] for words in (["x", "y"], ["z"])]
    actual = text_encoders.inference(builder.pack(synonyms))
    x, y, z = reference.encode_text(["a x.", "a y.", "a z."])
    torch.testing.assert_close(actual[0], torch.stack([(x + y) / (x + y).norm(), z]), atol=1e-5, rtol=0)
