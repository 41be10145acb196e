from hypothesis import given, settings
from hypothesis import strategies as st

from dop_rt.data.csv_escaping import escape_cell, unescape_cell


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text() | st.lists(st.sampled_from([*"\\nt=' \t\n\udcff-", "x00", "udcff"])).map("".join))
def test_escape_cell_round_trips_as_one_line_without_formula(text):
    cell = escape_cell(text)
    assert unescape_cell(cell) == text
    assert len(cell.encode().decode().splitlines()) <= 1
    assert not cell.lstrip().startswith(("=", "+", "-", "@"))


def test_escape_cell_doubles_only_ambiguous_backslashes():
    assert [escape_cell(text) for text in ("a\\b", "\\theta", "\theta")] == ["a\\b", "\\\\theta", "\\theta"]
