"""Request formats, validation and scores of `POST /`."""

import json
import tracemalloc

import pytest
from huggingface_hub import InferenceClient
from PIL import Image

from dop_rt import Classifier, DopError
from dop_rt.config import ServerLimits
from dop_rt.server.protocol import RawRequest, parse_request
from tests.helpers import LABELS, assert_cli_error, encode_image, parse_rows
from tests.server.client import IMAGE_BYTES, make_json_body, send_form, send_request

FILE_FIELD = ("file", ("a.png", IMAGE_BYTES))


def test_hugging_face_client_scores_match_cli(start_server, run_cli, cli_options, image_directory):
    port, _ = start_server()
    client = InferenceClient(model=f"http://127.0.0.1:{port}", token="hf_test")
    image_path = image_directory / "00.png"
    for template in (None, "a map of {}"):
        template_options = ["--template", template] if template else []
        (row,) = parse_rows(run_cli("classify", image_path, *cli_options, *template_options, "--format=jsonl").stdout)
        responses = [client.zero_shot_image_classification(image_path, LABELS, hypothesis_template=template)]
        if not template:
            responses.append(client.image_classification(IMAGE_BYTES))
        assert [entry.label for entry in responses[0]] == [entry["label"] for entry in row["top"]]
        expected_scores = [entry["score"] for entry in row["top"]]
        for response in responses:
            assert [entry.score for entry in response] == pytest.approx(expected_scores, abs=1e-5)
    assert len(client.image_classification(IMAGE_BYTES, top_k=2, function_to_apply="softmax")) == 2


def test_multi_label_and_few_shot_scores_match_python_api(start_server, fp32_backbone, image_directory, tmp_path):
    examples_directory = tmp_path / "examples"
    for index, label in enumerate(LABELS[:3], 1):
        (examples_directory / label).mkdir(parents=True)
        (image_directory / f"{index:02}.png").rename(examples_directory / label / "a.png")
    port, _ = start_server(examples=str(examples_directory))
    for body, labels, options in [
        (IMAGE_BYTES, LABELS, {"examples": examples_directory}),
        (make_json_body(LABELS[:4]), LABELS[:4], {"examples": examples_directory}),
        (make_json_body(["cat", "car"]), ["cat", "car"], {}),
        (make_json_body(["cat"], multi_label=True), ["cat"], {"multi_label": True}),
    ]:
        expected = dict(Classifier(labels, fp32_backbone, **options).classify(IMAGE_BYTES).top)
        actual = {entry["label"]: entry["score"] for entry in send_request(port, body)[1]}
        assert actual == pytest.approx(expected, abs=1e-5)


def test_invalid_request_returns_status_and_cause(start_server, image_directory):
    port, _ = start_server(default_labels=[], max_body_mb=0.1, max_megapixels=1, max_labels=3)
    for body, expected_status, expected_message in [
        (IMAGE_BYTES, 400, "candidate_labels"),
        (b"", 400, "empty"),
        ("{", 400, "JSON"),
        (make_json_body("a, b"), 400, "candidate_labels"),
        (make_json_body(["a"]), 400, "at least two"),
        (make_json_body(list("abcd")), 400, "limit is 3"),
        (make_json_body(["a", "x " * 90]), 400, "too long"),
        (make_json_body(["a", "b"], hypothesis_template="none"), 400, "{}"),
        (make_json_body(["a", "b"], IMAGE_BYTES[:100]), 400, "is truncated"),
        (make_json_body(["a", "b"], f"http://127.0.0.1:{port}/info"), 400, "no URL or path"),
        (make_json_body(["a", "b"], str(image_directory / "00.png")), 400, "no URL or path"),
        (make_json_body(["a", "b"], encode_image(Image.new("1", (2000, 2000)))), 413, "1 megapixels"),
        (iter([b"x" * 60_000] * 2), 413, "0.1 MB"),
    ]:
        status, response = send_request(port, body)
        assert status == expected_status, response
        assert expected_message in response["error"]
    assert send_request(port, b"", **{"Content-Length": "999999999"})[0] == 413
    assert send_request(port, make_json_body(["a", "b"]))[0] == 200


def test_form_and_query_string_are_equivalent_to_json(start_server):
    port, _ = start_server()
    assert send_form(port, FILE_FIELD) == send_form(port, ("image", IMAGE_BYTES)) == send_request(port, IMAGE_BYTES)
    labels = ["café", "b", "c"]
    expected = send_request(port, make_json_body(labels, top_k=2))
    assert len(expected[1]) == 2
    label_fields = [("candidate_labels", label) for label in labels]
    assert send_form(port, *label_fields, ("top_k", "2"), FILE_FIELD) == expected
    assert send_form(port, FILE_FIELD, ("candidate_labels", '["café", "b", "c"]'), path="/?top_k=2") == expected
    assert send_form(port, FILE_FIELD, ("parameters", json.dumps({"candidate_labels": labels, "top_k": 2}))) == expected
    assert send_request(port, IMAGE_BYTES, "/?candidate_labels=caf%C3%A9,+b,c&top_k=2") == expected


def test_unknown_duplicate_and_malformed_fields_are_rejected(start_server):
    port, _ = start_server()
    for (status, response), expected_message in [
        (send_request(port, make_json_body(None, classes=["a", "b"])), "unknown field parameters.classes"),
        (send_request(port, json.dumps({"inputs": "", "top_k": 1})), "unknown field top_k"),
        (send_request(port, make_json_body(None, function_to_apply="sigmoid")), "softmax"),
        (send_request(port, IMAGE_BYTES, "/?labels=a,b"), "unknown field labels"),
        (send_request(port, make_json_body(None, top_k=1), "/?top_k=2"), "duplicate parameter top_k"),
        (send_request(port, path="/info?full=1"), "takes no parameters"),
        (send_form(port, FILE_FIELD, ("colour", "red")), "unknown field colour"),
        (send_form(port, FILE_FIELD, FILE_FIELD), "contains 2"),
        (send_form(port, ("top_k", "1")), "contains 0"),
        (send_form(port, FILE_FIELD, ("top_k", b"\xff")), "cannot parse the form"),
        (send_request(port, IMAGE_BYTES, **{"Content-Type": "multipart/form-data"}), "no boundary"),
        (send_request(port, IMAGE_BYTES, **{"Content-Type": "multipart/form-data; boundary=x"}), "the form"),
    ]:
        assert status == 400, response
        assert expected_message in response["error"]


def test_response_is_empty_when_no_label_passes_thresholds(start_server, run_cli):
    def classify_with_thresholds(body, **thresholds):
        port, _ = start_server(thresholds=thresholds)
        return send_request(port, body)

    _, scores = classify_with_thresholds(IMAGE_BYTES)
    top_score = scores[0]["score"]
    assert classify_with_thresholds(IMAGE_BYTES, min_score=top_score - 0.01) == (200, scores)
    assert classify_with_thresholds(IMAGE_BYTES, min_score=(top_score + 1) / 2) == (200, [])
    assert classify_with_thresholds(make_json_body(["a", "b"]), min_cosine=0.99) == (200, [])
    assert_cli_error(run_cli("serve", "--min-cosine=2"), 2, "min_cosine")


@pytest.mark.parametrize("label", [1, [], "a"])
def test_parse_request_rejects_millions_of_labels_before_parsing(label):
    request = RawRequest(make_json_body([label] * 2_000_000).encode(), "", [])
    tracemalloc.start()
    with pytest.raises(DopError, match="limit is 1,000 labels"):
        parse_request(request, ServerLimits())
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 1e6
