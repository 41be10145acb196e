from importlib.resources import files

import pytest

from dop_rt import DopError
from dop_rt.config import OutputConfig
from dop_rt.data.labels import parse_label
from dop_rt.data.negations import find_negations


def find_in_lines(lines, **output_options):
    labels = [parse_label(line, f"line {number}") for number, line in enumerate(lines, 1)]
    return find_negations(labels, OutputConfig(**output_options))


@pytest.mark.parametrize(
    ("label", "negation"),
    [
        *(("dog", text) for text in ("not a dog", "no dog", "non-dog", "nondog", "not_dog", "NotDog", "NoDog")),
        *(("dog", text) for text in ("NOT A DOG", "no dogs", "anything but a dog", "other = not a dog")),
        ("Dogs", "not a dog"),
        ("puppy", "no puppies"),
        ("person", "no people"),
        ("hot dog", "not hotdog"),
        ("hat", "without a hat"),
        ("with_mask", "without_mask"),
        ("a photo of a dog", "not a photo of a dog"),
        ("a photo of a dog", "a photo without a dog."),
        ("This is a dog.", "This is not a dog."),
        ("a photo", "not a photo"),
        ("stop sign", "no stop sign"),
        ("no entry sign", "not a no entry sign"),
        ("sku-7 = sofa | couch", "not a couch"),
        ("sku-7 = sofa", "not sku-7"),
    ],
)
def test_find_negations_matches_negation_in_either_order(label, negation):
    assert find_in_lines([label, negation]) == {1: 0}
    assert find_in_lines([negation, label]) == {0: 1}


@pytest.mark.parametrize(
    "lines",
    [
        ["no entry sign", "stop sign", "entry sign"],
        ["no parking sign", "parking sign"],
        ["no entry", "no finding", "yes", "no"],
        ["non-alcoholic beer", "beer", "alcoholic beer"],
        ["non-fiction", "poetry"],
        ["nonstarter", "starter", "no-hitter", "hitter"],
        ["knot", "notebook", "notice", "ice", "notable", "table", "none", "e"],
        ["forget-me-not", "touch-me-not plant", "do not enter sign", "coffee without milk", "coffee"],
        ["dog", "not_dog = cat | horse"],
    ],
)
def test_find_negations_ignores_ordinary_labels(lines):
    assert find_in_lines(lines) == {}


def test_find_negations_ignores_imagenet_21k_names():
    lines = files("timm.data").joinpath("_info", "imagenet_synset_to_lemma.txt").read_text().splitlines()
    assert find_in_lines(lines) == {}


def test_find_negations_accepts_any_label_count_in_multi_label_mode():
    assert find_in_lines(["cap", "caps", "not a cap", "no cat", "cat"], multi_label=True) == {2: 0, 3: 4}


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        (["dog", "cat", "not a dog"], {}, "line 3: .* 'not a dog' overlaps .* use --multi-label"),
        (["cat", "not a dog"], {}, "line 2: .* negates none of the other labels; add the negated label"),
        (["without a hat"], {"multi_label": True}, "line 1: .* negates none"),
        (["dog", "cat", "neither a dog nor a cat"], {}, "line 3: .* negates none .* --multi-label"),
        (["man with a hat", "man without a hat"], {}, "line 2: .* only part of 'man with a hat'; .* 'not a hat'"),
        (["dog", "not a dog"], {"min_cosine": 0.1}, "replace --min-cosine with --min-score"),
    ],
)
def test_find_negations_rejects_negation_that_is_not_complement(lines, options, message):
    with pytest.raises(DopError, match=message):
        find_in_lines(lines, **options)
