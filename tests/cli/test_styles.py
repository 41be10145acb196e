from PIL import Image

from dop_rt.method.prompts import sample_style_words
from tests.helpers import assert_cli_error


def test_styles_lists_nearest_words_and_writes_plot(run_cli, cli_options, tmp_path):
    result = run_cli("styles", *cli_options, "--no-tdl", "--words=2", "--plot", tmp_path / "styles.png")
    rows = [line.split() for line in result.stdout.splitlines()]
    assert [row[0] for row in rows] == sample_style_words(10, 0)
    assert ["sketch", "sketch", "1.00,"] in [row[:3] for row in rows]
    assert Image.open(tmp_path / "styles.png").size == (900, 400)


def test_styles_rejects_method_without_style_tokens(run_cli, cli_options):
    assert_cli_error(run_cli("styles", *cli_options, "--method=clip"), 2, "no style tokens")
