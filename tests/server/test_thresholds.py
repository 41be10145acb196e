"""Per-label thresholds, in the server's options and in a request."""

from urllib.parse import urlencode

import pytest

from dop_rt import Classifier
from tests.helpers import assert_cli_error
from tests.server.client import IMAGE_BYTES, make_json_body, send_form, send_request

LABELS = ["a=1", "it's, b", "cat"]


def test_request_thresholds_override_those_of_the_server(start_server):
    port, _ = start_server(default_labels=LABELS, thresholds={"min_score": {"": 1.0, "a=1": 0.0}})
    assert send_request(port, path="/info")[1]["thresholds"] == {"min_score": {"": 1.0, "a=1": 0.0}}
    for labels, min_score, expected in [
        (None, None, {"a=1"}),
        (["a=1", "dog"], None, {"a=1"}),
        (["cat", "dog"], None, set()),
        (None, {"cat": 0}, {"a=1", "cat"}),
        (None, {"": 0, "cat": 1}, {"a=1", "it's, b"}),
        (None, 1, set()),
    ]:
        status, scores = send_request(port, make_json_body(labels, multi_label=True, min_score=min_score))
        assert (status, {entry["label"] for entry in scores}) == (200, expected)


def test_form_and_query_repeat_min_score(start_server):
    port, _ = start_server(default_labels=LABELS)
    fields = [("multi_label", "true"), ("min_score", "a=1=1"), ("min_score", "it's, b=1")]
    for _, scores in (
        send_request(port, IMAGE_BYTES, f"/?{urlencode(fields)}"),
        send_form(port, ("file", ("a.png", IMAGE_BYTES)), *fields),
    ):
        assert [entry["label"] for entry in scores] == ["cat"]


def test_single_label_response_depends_only_on_best_label_threshold(start_server, fp32_backbone):
    port, _ = start_server(default_labels=LABELS)
    best, second, _ = Classifier(LABELS, fp32_backbone).classify(IMAGE_BYTES).top
    assert send_request(port, make_json_body(None, min_score={best.label: 1})) == (200, [])
    assert len(send_request(port, make_json_body(None, min_score={second.label: 1}))[1]) == 3


@pytest.mark.parametrize("min_score", [{"cats": 0.5}, {"cat": 2}, {"cat": None}, {"cat": True}, [0.5], "high", 10**400])
def test_invalid_request_threshold_is_rejected(start_server, min_score):
    status, body = send_request(start_server(default_labels=LABELS)[0], make_json_body(None, min_score=min_score))
    assert status == 400
    assert "min_score" in body["error"]


def test_serve_rejects_threshold_of_unknown_label(run_cli, cli_options):
    assert_cli_error(run_cli("serve", *cli_options, "--port=0", "--min-score=dogs=0.5"), 2, "'dogs'")
