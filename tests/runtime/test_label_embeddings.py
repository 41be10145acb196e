import subprocess

import pytest
import torch

from dop_rt import Classifier, DopError
from dop_rt.runtime import label_embeddings
from tests.helpers import COMMAND, LABELS, assert_same_rows, parse_rows


@pytest.fixture
def encoded_labels(empty_cache, monkeypatch):
    """An empty cache, and a list that gains the name of each label that is encoded."""
    names, build_prompt_ensemble = [], label_embeddings.build_prompt_ensemble

    def record_labels(labels, *args):
        names.extend(label.name for label in labels)
        return build_prompt_ensemble(labels, *args)

    monkeypatch.setattr(label_embeddings, "build_prompt_ensemble", record_labels)
    return names


def compute_label_embeddings(labels, backbone, **options):
    return Classifier(labels, backbone, **options).pipeline.head.label_embeddings


def test_only_new_label_is_encoded(fp32_backbone, encoded_labels):
    first = compute_label_embeddings(LABELS, fp32_backbone)
    encoded_labels.clear()
    second = compute_label_embeddings([*LABELS[::-1], "pony"], fp32_backbone, views=3, top_k=1)
    assert encoded_labels == ["pony"]
    assert torch.equal(second.anchor[:-1].flip(0), first.anchor)


def test_other_weights_or_template_miss_cache(fp32_backbone, siglip_bundle, encoded_labels):
    siglip = fp32_backbone.load_sibling(siglip_bundle)
    for backbone, template in [(fp32_backbone, ""), (fp32_backbone, "a map of {}"), (siglip, "")]:
        encoded_labels.clear()
        Classifier(LABELS, backbone, template=template)
        assert encoded_labels == LABELS


def test_style_tokens_depend_on_labels_only_in_paper_preset(fp32_backbone):
    def get_tokens(labels, **options):
        return compute_label_embeddings(labels, fp32_backbone, **options).styles.tokens

    assert torch.equal(get_tokens(LABELS), get_tokens(LABELS[1:]))
    assert not torch.equal(get_tokens(LABELS), get_tokens(LABELS, tdl_epochs=1))
    assert not torch.equal(get_tokens(LABELS, method="paper"), get_tokens(LABELS[1:], method="paper"))


def test_labels_with_identical_tokens_are_merged_or_rejected(fp32_backbone, siglip_bundle, caplog):
    siglip = fp32_backbone.load_sibling(siglip_bundle)
    assert Classifier(["t-shirt", "dog", "tshirt"], siglip).labels == ["t-shirt", "dog"]
    assert "'tshirt' into 't-shirt'" in caplog.text
    assert Classifier(["C", "C++", "C#"], fp32_backbone).labels == ["C", "C++", "C#"]
    for labels in (["C", "C++"], ["1.5", "15"], ["A", "A-"]):
        with pytest.raises(DopError, match="label 2: this model tokenizes"):
            Classifier(labels, siglip)
    with pytest.raises(DopError, match="drops punctuation"):
        Classifier(["dog", "???"], siglip)


def test_unwritable_cache_is_only_a_warning(fp32_backbone, empty_cache, image_directory, caplog):
    empty_cache.write_text("a file")
    assert not any(row.error for row in Classifier(LABELS, fp32_backbone).classify_many(image_directory))
    assert "without storing" in caplog.text


def test_two_processes_fill_one_cache(fp32_backbone, cli_options, image_directory, encoded_labels, encoded_view_counts):
    command = [*COMMAND, "classify", image_directory, *cli_options, "--format=jsonl", "--threads=1"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    first_rows, second_rows = (parse_rows(process.communicate()[0]) for process in processes)
    assert len(first_rows) == 12
    assert_same_rows(first_rows, second_rows)
    list(Classifier(LABELS, fp32_backbone).classify_many(image_directory))
    assert not encoded_labels
    assert not encoded_view_counts
