from hypothesis import given, settings
from hypothesis import strategies as st

from dop_rt.method.prompts import PromptBuilder

START_ID, END_ID = 49406, 49407
EDGE_CASE_LABELS = [
    "St. Bernard",
    "C++",
    "R&amp;D",
    "crème brûlée",
    "it's",
    "猫",
    "собака",
    "a * b",
    "{}",
    "cafÃ©",
    "2024",
]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from(EDGE_CASE_LABELS) | st.text(st.characters(codec="utf-8", exclude_categories=["Cn"]), max_size=6))
def test_prompt_token_ids_match_open_clip(backbone_and_reference, label):
    backbone, reference = backbone_and_reference
    actual = PromptBuilder(backbone.artifacts.tokenizer).tokenize_prompt("a photo of a {}.", label)
    expected = reference.tokenize([f"a photo of a {label}."])[0].tolist()
    assert [*actual, *[0] * (len(expected) - len(actual))] == expected


def test_tokenizer_encodes_special_token_names_as_text(fp32_backbone):
    ids = fp32_backbone.artifacts.tokenizer("a <end_of_text> or <start_of_text> dog")
    assert [token_id for token_id in ids if token_id >= START_ID] == [ids[0], ids[-1]] == [START_ID, END_ID]
