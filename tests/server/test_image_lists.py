"""`POST /` with a list of images, and with a request's own `min_score`."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from dop_rt import Classifier
from dop_rt.server.service import Service
from tests.helpers import encode_image, make_test_image, wait_until
from tests.server.client import IMAGE_BYTES, make_json_body, send_request


def encode_base64(data):
    return base64.b64encode(data).decode()


def make_list_body(inputs, **parameters):
    return json.dumps({"inputs": inputs, "parameters": parameters})


def test_list_gives_scores_of_single_requests_in_order(start_server):
    port, _ = start_server(max_queue=2)
    images = [encode_image(make_test_image(seed)) for seed in range(7)]
    inputs = [{"image": encode_base64(images[0])}, *map(encode_base64, images[1:])]
    status, entries = send_request(port, make_list_body(inputs, candidate_labels=["cat", "car", "tree"], top_k=2))
    assert status == 200
    for entry, image in zip(entries, images, strict=True):
        expected = send_request(port, make_json_body(["cat", "car", "tree"], image, top_k=2))[1]
        assert entry == [pytest.approx(label_score, abs=1e-4) for label_score in expected]
    assert send_request(port, make_list_body([encode_base64(IMAGE_BYTES)]))[1] == [send_request(port, IMAGE_BYTES)[1]]


def test_bad_image_fails_only_its_entry(start_server):
    port, _ = start_server(max_megapixels=1)
    files = [IMAGE_BYTES[:100], IMAGE_BYTES, encode_image(Image.new("1", (2000, 2000)))]
    status, entries = send_request(port, make_list_body([*map(encode_base64, files), "photos/cat.jpg?"]))
    assert status == 200
    assert entries[1] == send_request(port, IMAGE_BYTES)[1]
    for index, expected_message in [(0, "is truncated"), (2, "1 megapixels"), (3, "no URL or path")]:
        assert expected_message in entries[index]["error"]


def test_invalid_list_fails_whole_request(start_server):
    port, _ = start_server(max_inputs=2)
    image = encode_base64(IMAGE_BYTES)
    for body, expected_message in [
        (make_list_body([]), "has 0 inputs"),
        (make_list_body([image] * 3), "--max-inputs"),
        (make_list_body([image, 7]), "valid string"),
        (make_list_body([image, image], candidate_labels=["a"]), "at least two"),
        (make_list_body([image], min_score=1.5), "min_score"),
    ]:
        status, response = send_request(port, body)
        assert status == 400
        assert expected_message in response["error"]


def test_list_holds_at_most_max_queue_decoded_images(start_server, block_method, monkeypatch):
    port, service = start_server(max_queue=3)
    decoded_files, decode_image = [], Service._decode_image
    monkeypatch.setattr(
        Service, "_decode_image", lambda self, file: decoded_files.append(file) or decode_image(self, file)
    )
    blocker = block_method(Classifier, "classify_batch")
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(send_request, port, make_list_body([encode_base64(IMAGE_BYTES)] * 20))
        assert blocker.entered.wait(60)
        wait_until(lambda: len(blocker.calls[0][1]) + service.batcher._queue.qsize() >= 3)
        assert len(decoded_files) == 3
        blocker.released.set()
        assert len(future.result()[1]) == 20


@pytest.mark.parametrize("multi_label", [False, True])
def test_request_min_score_matches_python_api(start_server, fp32_backbone, multi_label):
    labels = ["cat", "car", "tree"]
    port, _ = start_server(thresholds={"min_score": 1.0})
    assert send_request(port, make_json_body(labels, multi_label=multi_label)) == (200, [])
    top = Classifier(labels, fp32_backbone, multi_label=multi_label).classify(IMAGE_BYTES).top
    for min_score in (0, (top[0].score + top[1].score) / 2, (top[0].score + 1) / 2):
        expected = Classifier(labels, fp32_backbone, multi_label=multi_label, min_score=min_score).classify(IMAGE_BYTES)
        expected_labels = list(expected.labels) if multi_label else [entry.label for entry in top if expected.label]
        _, scores = send_request(port, make_json_body(labels, multi_label=multi_label, min_score=min_score))
        assert [entry["label"] for entry in scores] == expected_labels
