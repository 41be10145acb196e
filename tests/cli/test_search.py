import csv
import html
import os
import re
import shutil
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from dop_rt import Classifier, DopError
from tests.helpers import LABELS, assert_cli_error, make_test_image, parse_rows


@pytest.fixture(scope="module")
def classifier(fp32_backbone):
    return Classifier(LABELS, fp32_backbone, method="ensemble")


@pytest.fixture
def run_search(run_cli, model_options, image_directory, monkeypatch):
    monkeypatch.chdir(image_directory.parent)
    return lambda *arguments, **options: run_cli("search", *model_options, *arguments, **options)


def test_cosines_match_open_clip(run_search, reference_model, image_directory):
    paths = sorted(image_directory.iterdir())
    with torch.inference_mode():
        pixels = torch.stack([reference_model.preprocess(Image.open(path)) for path in paths])
        cosines = reference_model.model.encode_image(pixels, normalize=True) @ reference_model.encode_text(["a dog"])[0]
    rows = parse_rows(run_search(image_directory, "--text=a dog", "--no-whole", "--format=jsonl").stdout)
    expected = dict(zip(map(str, paths), cosines.tolist(), strict=True))
    assert {row["path"]: row["cosine"] for row in rows} == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("seed", range(3))
def test_ranking_equals_brute_force(seed, classifier, tmp_path):
    rng = np.random.default_rng(seed)
    paths = [str(tmp_path / f"{index:03}.png") for index in range(80)]
    for path in paths:  # few distinct images, so that there are ties
        make_test_image(100 * seed + rng.integers(30), (8, 8)).save(path)
    embeddings = classifier.embed(paths).astype(np.float64)
    embeddings = classifier.embed(paths).astype(np.float64)  # from the store, where identical files share one
    query = classifier.embed_text(["a dog", "a house"]).sum(0) + embeddings[0]
    cosines = (embeddings * query / np.linalg.norm(query)).sum(1)
    for top_k in (1, int(rng.integers(2, 80)), 1000):
        hits = classifier.search(tmp_path, text=["a dog", "a house"], like=paths[0], top_k=top_k)
        expected = np.argsort(-cosines, kind="stable")[:top_k]
        assert [(hit.index, hit.path) for hit in hits] == [(index, paths[index]) for index in expected]
        assert [hit.cosine for hit in hits] == pytest.approx(cosines[expected], abs=1e-6)


def test_images_in_memory_are_identified_by_index(classifier, caplog):
    images = [make_test_image(0), b"broken", make_test_image(1), make_test_image(2)]
    hits = classifier.search(images, like=np.asarray(images[2]))
    assert (hits[0].path, hits[0].index, hits[0].cosine) == (None, 2, pytest.approx(1))
    assert sorted(hit.index for hit in hits) == [0, 2, 3]
    assert "skipped image 1" in caplog.text
    assert classifier.search([], text="a dog") == []


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "query is empty"), ({"text": "a", "top_k": 0}, "top_k"), ({"like": b"broken"}, "example image")],
)
def test_invalid_query_raises(options, message, classifier, image_directory):
    with pytest.raises(DopError, match=message):
        classifier.search(image_directory, **options)


def test_only_images_that_store_lacks_are_encoded(
    run_search, run_cli, cli_options, image_directory, empty_cache, encoded_view_counts
):
    run_cli("classify", "images", *cli_options, "--method=ensemble")
    make_test_image(99).save("images/03.png")
    os.rename("images/04.png", "images/renamed.png")
    encoded_view_counts.clear()
    result = run_search("images", "--like=images/renamed.png", "--top-k=1")
    assert (result.exit_code, result.stdout, sum(encoded_view_counts)) == (0, "images/renamed.png\n", 1)
    assert re.search("12 searched in .*, 1 encoded", result.stderr)
    make_test_image(99).save("query.png")
    assert run_search("images", "--like=query.png", "--top-k=1").stdout == "images/03.png\n"


def test_paths_are_safe_to_pipe(run_search):
    names = ["-rf.png", "two\nlines.png", os.fsdecode(b"\xff.png"), "=1.png"]
    for name in names:
        shutil.copy("images/00.png", f"./{name}")
    arguments = ["--text=a dog", "--", *names]
    assert run_search(*arguments).stdout_bytes == b"./-rf.png\ntwo\\nlines.png\n\xff.png\n=1.png\n"
    assert run_search("--format=paths0", *arguments).stdout_bytes == b"./-rf.png\0two\nlines.png\0\xff.png\0=1.png\0"
    assert list(csv.reader(run_search("--format=csv", *arguments).stdout.splitlines()))[-1][0] == "'=1.png"


def test_unreadable_image_is_skipped_and_sets_exit_code(run_search):
    result = run_search("-", "--text=a dog", "--format=table", input="missing.png\nimages/00.png\n")
    assert result.exit_code == 1
    assert re.fullmatch(r"cosine  path\n[ -]0\.\d{3}  images/00\.png\n", result.stdout)
    assert "skipped missing.png" in result.stderr


def test_hits_name_their_shard(run_search):
    with tarfile.open("a.tar", "w") as archive:
        archive.add("images", "dog")
    run_search("a.tar", "--like=a.tar/dog/07.png", "--top-k=2", "-o", "hits.parquet")
    row, _ = pq.read_table("hits.parquet").to_pylist()
    assert (row["path"], row["cosine"], row["shard"], row["member"]) == ("a.tar/dog/07.png", 1, "a.tar", "dog/07.png")


def test_page_shows_hits_in_order_and_escapes_text(run_search, tmp_path):
    os.rename("images/00.png", 'images/<b>".png')
    arguments = ["images", "--text=<script>dog", "--like=images/01.png"]
    for _ in range(2):  # a page of hits may be replaced
        assert run_search(*arguments, "-o", "hits.html").exit_code == 0
    page = (tmp_path / "hits.html").read_text()
    shown_paths = re.findall(r'<img src="data:image/webp;base64,[^"]+" alt="([^"]*)"', page)
    assert list(map(html.unescape, shown_paths)) == ["images/01.png", *run_search(*arguments).stdout.splitlines()]
    assert "<script" not in page
    assert '<b>"' not in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no query"),
        (["--text= "], "--text is empty"),
        (["--like=images"], "is not a file"),
        (["--text=a", "-o", "hits.png"], "cannot infer the format"),
        (["--text=a", "-o", "notes.txt"], "use --overwrite"),
        (["--text=a", "-o", "images/00.png", "--format=csv", "--overwrite"], "is one of the images"),
        (["--like=notes.txt", "-o", "notes.txt", "--overwrite"], "is one of the --like images"),
    ],
)
def test_invalid_arguments_modify_nothing(arguments, message, run_search, tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    assert_cli_error(run_search("images", *arguments), 2, message)
    assert (tmp_path / "notes.txt").read_text() == "notes"
