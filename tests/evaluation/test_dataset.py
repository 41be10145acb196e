from collections import Counter

import pytest
from timm.data import ImageNetInfo

from dop_rt import DopError
from dop_rt.data.labels import validate_labels
from dop_rt.evaluation.dataset import Example, read_dataset, sample_examples
from dop_rt.evaluation.presets import DATASETS
from tests.evaluation.helpers import write_dataset


@pytest.mark.parametrize(
    ("preset_name", "directories", "expected", "class_count"),
    [
        ("pacs", ["kfold/sketch/dog", "kfold/photo/house"], [("photo", "house"), ("sketch", "dog")], 2),
        ("vlcs", ["SUN/full/0", "SUN/full/4", "SUN/train/0"], [("SUN", "bird"), ("SUN", "person")], 5),
        ("vlcs", ["SUN09/bird", "LabelMe/car"], [("LabelMe", "car"), ("SUN09", "bird")], 2),
        ("office-home", ["Art/Alarm_Clock", "Real World/Bed"], [("Art", "Alarm Clock"), ("Real World", "Bed")], 2),
        ("domainnet", ["real/hot_dog", "quickdraw/axe"], [("quickdraw", "axe"), ("real", "hot dog")], 2),
        ("imagenet-v2", ["10", "2"], [("all", "brambling"), ("all", "great white shark")], 1000),
        ("imagenet-r", ["n01443537"], [("all", "goldfish")], 200),
        ("imagenet-a", ["n01498041"], [("all", "stingray")], 200),
        ("imagenet-sketch", ["n01440764"], [("all", "tench")], 1000),
    ],
)
def test_read_dataset_supports_published_layout(tmp_path, preset_name, directories, expected, class_count):
    examples, labels = read_dataset(write_dataset(tmp_path, *directories), DATASETS[preset_name])
    prompt_texts = {label.name: label.synonyms[0] for label in labels}
    assert [(example.domain, prompt_texts[example.label]) for example in examples] == expected
    assert len(labels) == class_count


def test_read_dataset_keeps_imagenet_classes_with_equal_names_distinct(tmp_path):
    _, labels = read_dataset(write_dataset(tmp_path, ImageNetInfo().label_names()[0]), DATASETS["imagenet-sketch"])
    assert len({label.name for label in labels}) == 1000
    assert len(validate_labels(labels)) == 1000


def test_read_dataset_rejects_mixed_layout(tmp_path):
    with pytest.raises(DopError, match="does not fit the layout"):
        read_dataset(write_dataset(tmp_path, "dog", "art/dog"))


def test_read_dataset_rejects_unknown_class(tmp_path):
    with pytest.raises(DopError, match="n01440764 is not among the labels"):
        read_dataset(write_dataset(tmp_path, "n01440764"), DATASETS["imagenet-r"])


def test_sample_examples_is_stratified_nested_and_seeded():
    examples = [Example(str(index), "all", "dog" if index < 80 else "cat") for index in range(100)]
    assert Counter(example.label for example in sample_examples(examples, 10, 0)) == {"dog": 8, "cat": 2}
    assert set(sample_examples(examples, 10, 0)) < set(sample_examples(examples, 20, 0))
    assert sample_examples(examples, 10, 0) != sample_examples(examples, 10, 1)
