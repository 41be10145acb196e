import unicodedata
from pathlib import PureWindowsPath

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dop_rt import DopError
from dop_rt.data.directory_names import make_directory_name, make_directory_names, parse_directory_name


@pytest.mark.parametrize(
    ("label", "name"),
    [
        ("fire engine", "fire engine"),
        ("Café, 100%", "Café, 100%"),
        ("../x", "%2E.%2Fx"),
        ("a\\b", "a%5Cb"),
        ("CON", "%43ON"),
        ("nul.txt", "%6Eul.txt"),
        ("console", "console"),
        ("etc.", "etc%2E"),
        ("a%2Fb", "a%252Fb"),
        ("(none of these)", "%28none of these)"),
        (None, "(none of these)"),
    ],
)
def test_directory_name_round_trips(label, name):
    assert (make_directory_name(label), parse_directory_name(name)) == (name, label)


def test_parse_directory_name_preserves_invalid_percent_encoding():
    assert parse_directory_name("100%beef") == "100%beef"


def test_make_directory_name_rejects_label_over_255_bytes():
    with pytest.raises(DopError, match="too long"):
        make_directory_name("é" * 128)


@settings(derandomize=True, deadline=None)
@given(st.sets(st.text("aAéÉe\u0301ßsS%2F./ \n", min_size=1, max_size=3) | st.text(min_size=1, max_size=9)))
def test_make_directory_names_returns_distinct_portable_names(labels):
    names = make_directory_names([*labels, None])
    assert len({unicodedata.normalize("NFC", name).casefold() for name in names.values()}) == len(names)
    for label, name in names.items():
        assert parse_directory_name(name) == label
        assert PureWindowsPath(name).parts == (name,)
        assert name == name.strip(". ")
