import pickle
import typing
from dataclasses import fields
from pathlib import Path

import pytest

from dop_rt import DopError, Settings
from dop_rt.config import PRESETS, ClassifierConfig, ClassifierOptions, ModelSpec, OutputConfig, RuntimeConfig


def test_paper_preset_has_published_settings():
    paper = PRESETS["paper"]
    assert (paper.styles, paper.views, paper.count_kept_views(64)) == (10, 64, 6)
    assert (paper.vdl_steps, paper.learning_rate) == (2, 5e-3)
    assert not any([paper.has_anchor, paper.early_exit, paper.whole, paper.shortlist, paper.blend])


def test_only_clip_preset_is_baseline():
    assert [name for name, settings in PRESETS.items() if settings.is_baseline] == ["clip"]


@pytest.mark.parametrize(("view_count", "rho", "expected"), [(8, 0.5, 4), (8, 0.1, 1), (100, 0.29, 29), (1, 0, 1)])
def test_count_kept_views(view_count, rho, expected):
    assert Settings(rho=rho).count_kept_views(view_count) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"views": 0}, "views must be at least 1"),
        ({"rho": float("nan")}, "finite"),
        ({"styles": 2.5}, "an integer"),
        ({"vdl": "no"}, "true or false"),
        ({"anchor": "x"}, "one of"),
        ({"shortlist": 1}, "no entropy"),
        ({"styles": 0, "anchor": "none"}, "no prompt"),
        ({"template": "a photo"}, "where the label goes"),
        ({"veiws": 3}, "unknown setting 'veiws'"),
        ({"method": "tpt"}, "unknown method"),
        ({"device": "gpu"}, "cuda:N"),
        ({"backbone": "vit_b17"}, "unknown backbone"),
        ({"escalate": "vit_l15"}, "unknown backbone"),
        ({"multi_label": True, "adapt": True}, "adapt cannot be combined"),
        ({"multi_label": True, "escalate": "vit_l14"}, "escalate cannot be combined"),
    ],
)
def test_invalid_option_is_named(options, message):
    with pytest.raises(DopError, match=message):
        ClassifierConfig.from_options([], **options)


def test_classifier_options_list_every_field():
    specs = {spec.name: spec for group in (Settings, OutputConfig, RuntimeConfig) for spec in fields(group)}
    annotations = typing.get_type_hints(ClassifierOptions)
    assert annotations.keys() == specs.keys()
    for name, spec in specs.items():
        if "choices" in spec.metadata:
            assert typing.get_args(annotations[name]) == spec.metadata["choices"]
        else:
            assert annotations[name] == spec.type


def test_config_resolves_defaults_and_relative_paths_and_pickles(tmp_path, empty_cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("large").mkdir()
    ModelSpec.parse("rn50").save_as_default()
    config = ClassifierConfig.from_options([], escalate="large", views=2, top_k=1, threads=3)
    assert (config.model.name, config.escalation_model.bundle) == ("rn50", tmp_path / "large")
    assert (config.settings.views, config.output.top_k, config.runtime.threads) == (2, 1, 3)
    assert pickle.loads(pickle.dumps(config)) == config


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, False),
        ({"adapt": True}, True),
        ({"examples": "corrections.csv"}, True),
        ({"examples": "corrections.csv", "multi_label": True}, False),
        ({"examples": "."}, False),
        ({"examples": {"a.png": "dog"}}, False),
    ],
)
def test_corrections_imply_adaptation(options, expected):
    assert ClassifierConfig.from_options([], **options).needs_adaptation == expected
