import csv
import json
import pickle
import subprocess
import sys
import tarfile

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from dop_rt import Classifier
from dop_rt.results import ResultsReader
from tests.helpers import LABELS, assert_cli_error, encode_image, make_test_image, parse_rows


def read_rows(path):
    return pq.read_table(path).to_pylist() if path.suffix == ".parquet" else parse_rows(path.read_text())


def read_embeddings(path):
    rows = sorted(read_rows(path), key=lambda row: row["path"])
    return np.array([row["embedding"] for row in rows if not row.get("error")], np.float32)


@pytest.fixture
def expected_embeddings(fp32_backbone, image_directory):
    return Classifier(LABELS, fp32_backbone, store=False).embed(image_directory)


@pytest.mark.parametrize("options", [{}, {"multi_label": True}, {"exit_margin": 100}, {"method": "ensemble"}])
def test_predictions_have_embeddings_at_no_extra_encoding(
    options, fp32_backbone, image_directory, expected_embeddings, encoded_view_counts
):
    images = [b"broken", *(path.read_bytes() for path in sorted(image_directory.iterdir())[:3])]
    plain, classifier = (Classifier(LABELS, fp32_backbone, embeddings=flag, **options) for flag in (False, True))
    encoded_view_counts.clear()
    plain_predictions = list(plain.classify_many(images))
    plain_view_count = sum(encoded_view_counts)
    failed, *predictions = classifier.classify_many(images)
    assert sum(encoded_view_counts) == 2 * plain_view_count
    assert ([failed, *predictions], classifier.key) == (plain_predictions, plain.key)
    assert failed.embedding is plain_predictions[1].embedding is None
    np.testing.assert_allclose([prediction.embedding for prediction in predictions], expected_embeddings[:3], atol=1e-5)
    assert json.loads(json.dumps(predictions[0].to_dict()))["embedding"] == predictions[0].embedding.tolist()


def test_pickled_classifier_returns_embeddings(fp32_backbone):
    classifier = pickle.loads(pickle.dumps(Classifier(LABELS, fp32_backbone, embeddings=True)))
    assert classifier.classify(make_test_image(0)).embedding.shape == (fp32_backbone.width,)


@pytest.mark.parametrize("extension", [".jsonl", ".parquet"])
def test_embeddings_are_added_to_existing_results(
    extension, run_cli, cli_options, image_directory, expected_embeddings, tmp_path
):
    output = tmp_path / f"results{extension}"
    (image_directory / "broken.png").write_text("broken")
    arguments = ["classify", image_directory, *cli_options, "--method=ensemble", "-o", output]
    run_cli(*arguments)
    plain_rows = sorted(ResultsReader(output), key=lambda row: row["path"])
    assert "12 reclassified" in run_cli(*arguments, "--embeddings").stderr
    assert sorted(ResultsReader(output), key=lambda row: row["path"]) == plain_rows
    assert "12 already done" in run_cli(*arguments, "--embeddings").stderr
    np.testing.assert_allclose(read_embeddings(output), expected_embeddings, atol=1e-5)

    make_test_image(1).save(image_directory / "00.png")  # the old vector must not be carried over like an edit
    assert "1 changed" in run_cli(*arguments).stderr
    assert read_rows(output)[-1].get("embedding") is None
    assert "1 reclassified" in run_cli(*arguments, "--embeddings").stderr
    np.testing.assert_allclose(read_embeddings(output)[0], expected_embeddings[1], atol=1e-5)


def test_users_fields_with_builtin_names_are_kept(run_cli, cli_options, image_directory, tmp_path):
    output, fields = tmp_path / "results.jsonl", {"embedding": [1, 2], "row": 7, "shard": "train"}
    arguments = ["classify", image_directory / "00.png", *cli_options, "--method=ensemble", "-o", output]
    run_cli(*arguments)
    output.write_text(json.dumps(read_rows(output)[0] | fields) + "\n")
    run_cli(*arguments, "--embeddings")
    (row,) = read_rows(output)
    assert (len(row["embedding"]), row["embedding (user)"], row["row"], row["shard"]) == (32, [1, 2], 7, "train")


@pytest.mark.parametrize("extension", [".jsonl", ".parquet"])
def test_embed_matches_open_clip_and_resumes(
    extension, run_cli, model_options, reference_model, image_directory, tmp_path, monkeypatch
):
    paths = sorted(image_directory.iterdir())
    with torch.inference_mode():
        pixels = torch.stack([reference_model.preprocess(Image.open(path)) for path in paths])
        expected = reference_model.model.encode_image(pixels, normalize=True).numpy()
    (image_directory / "broken.png").write_text("broken")
    monkeypatch.chdir(image_directory)
    arguments = ["embed", ".", *model_options, "--no-whole", "-o", f"embeddings{extension}"]
    result = run_cli(*arguments)
    assert (result.exit_code, "12 embedded" in result.stderr, "1 failed" in result.stderr) == (1, True, True)

    monkeypatch.chdir(moved_directory := image_directory.rename(tmp_path / "moved"))
    output = moved_directory / arguments[-1]
    assert "1 failed, 12 already done" in run_cli(*arguments).stderr
    assert (read_embeddings(output) * expected).sum(1).min() > 0.999
    assert read_rows(output)[0]["file"] == str(moved_directory / "00.png")
    assert "label" not in read_rows(output)[0]
    assert_cli_error(run_cli(*arguments, "--whole"), 2, "other labels, settings or weights")
    assert_cli_error(run_cli("report", output), 2, "has embeddings but no labels")


def test_parquet_opens_in_other_tools(
    run_cli, cli_options, image_directory, expected_embeddings, tmp_path, monkeypatch
):
    output = tmp_path / "results.parquet"
    (image_directory / "broken.png").write_text("broken")
    run_cli("classify", image_directory, *cli_options, "--method=ensemble", "--embeddings", "-o", output)
    vectors = np.stack(pd.read_parquet(output).embedding.dropna())
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, expected_embeddings, atol=1e-5)

    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    query = "SELECT path, top[1].label = label FROM read_parquet(?) ORDER BY list_distance(embedding, ?) LIMIT 1"
    assert connection.execute(query, [str(output), vectors[5].tolist()]).fetchall() == [
        (f"{image_directory}/05.png", True)
    ]

    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
        monkeypatch.setenv(name, "1")
    script = (
        "import datasets, sys; rows = datasets.Dataset.from_parquet(sys.argv[1], cache_dir=sys.argv[2]); "
        "print(len(rows), len(rows[0]['embedding']))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, output, tmp_path / "hf"], text=True) == "13 32\n"

    assert run_cli("report", output).exit_code == 0
    run_cli("sort", output, "--into", tmp_path / "sorted")
    assert len(list((tmp_path / "sorted").glob("*/[0-9]*.png"))) == 12


@pytest.mark.parametrize("extension", [".jsonl", ".csv", ".parquet"])
def test_shard_fields_are_written_and_read(extension, run_cli, cli_options, image_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open("a.tar", "w") as archive:
        archive.add(image_directory / "00.png", "=x.png")
    for name, value in (("b", 7), ("c", "seven")):
        pq.write_table(pa.table({"image": [encode_image(make_test_image(1))], "label": [value]}), f"{name}.parquet")
    output = tmp_path / f"results{extension}"
    arguments = ["classify", *cli_options, "--method=ensemble", "-o", output, "images/02.png"]
    for shards in ([], ["a.tar"], ["b.parquet"]):
        run_cli(*arguments, *shards)
    if extension == ".parquet":
        assert read_rows(output)[-1]["columns"] == {"label": 7}
    elif extension == ".csv":
        assert list(csv.DictReader(output.read_text().splitlines()))[1]["member"] == "'=x.png"
    assert "3 already done" in run_cli(*arguments, "a.tar", "b.parquet", "c.parquet").stderr
    assert "4 classified" not in run_cli(*arguments).stderr
    assert [[row.get(name) for name in ("shard", "member", "row", "columns")] for row in ResultsReader(output)] == [
        [None, None, None, None],
        ["a.tar", "=x.png", None, None],
        ["b.parquet", None, 0, {"label": 7}],
        ["c.parquet", None, 0, {"label": "seven"}],
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["classify", "--embeddings", "-o", "a.csv"], "csv format cannot hold embeddings"),
        (["embed", "-o", "a.txt"], "table format cannot hold embeddings"),
        (["embed", "-o", "a.npy"], "cannot infer the format"),
        (["classify", "--format", "parquet"], "give -o FILE.parquet"),
        (["embed", "-o", "memory://user:secret@bucket/a.parquet"], "cannot be a URL such as memory://bucket/a.parquet"),
    ],
)
def test_invalid_output_is_refused(arguments, message, run_cli, image_directory, monkeypatch):
    monkeypatch.chdir(image_directory)
    assert_cli_error(run_cli(*arguments, "."), 2, message)


def test_examples_that_cover_the_input_are_reported_and_recorded(run_cli, cli_options, tmp_path):
    examples, output = tmp_path / "examples", tmp_path / "results.jsonl"
    for index, label in enumerate(LABELS):
        (examples / label).mkdir(parents=True)
        make_test_image(index).save(examples / label / "a.png")
    make_test_image(9).save(tmp_path / "other.png")
    arguments = ["classify", examples, *cli_options, "--method=ensemble", "--examples", examples]
    assert f"dop-rt eval {examples} -o disagreements.csv" in run_cli(*arguments, "-o", output).stderr
    assert ResultsReader(output).metadata.arguments.count("--examples") == 1
    assert "dop-rt eval" not in run_cli(*arguments, tmp_path / "other.png").stderr
