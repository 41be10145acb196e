"""Batching, the queue limit, and the preparation and caching of label sets under concurrent requests."""

import contextlib
import http.client
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest

from dop_rt import Classifier
from dop_rt.server.label_sets import LabelSets
from tests.helpers import encode_image, make_test_image, wait_until
from tests.server.client import IMAGE_BYTES, make_json_body, send_request


def test_queued_requests_are_batched_and_queue_is_bounded(start_server, block_method):
    port, _ = start_server(max_queue=6)
    images = [encode_image(make_test_image(seed)) for seed in range(6)]
    expected = [pytest.approx(send_request(port, image)[1][0], abs=2e-3) for image in images]
    blocker = block_method(Classifier, "classify_batch")
    with ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(send_request, port, images[0])]
        blocker.entered.wait(60)
        futures += [pool.submit(send_request, port, image) for image in images[1:]]
        wait_until(lambda: "dop_rt_queue 6.0" in send_request(port, path="/metrics")[1])
        assert send_request(port, IMAGE_BYTES)[0] == 429
        blocker.released.set()
        assert [future.result()[1][0] for future in futures] == expected
    assert max(len(batch) for _, batch in blocker.calls) > 1


def test_label_set_preparation_is_cancelled_when_all_its_clients_disconnect(start_server, block_method):
    port, service = start_server()
    blocker = block_method(LabelSets, "_build_classifier")
    label_sets = service.label_sets
    clients = [http.client.HTTPConnection("127.0.0.1", port, timeout=60) for _ in range(4)]
    for request_count, (client, label) in enumerate(zip(clients, "abcc", strict=True), 1):
        client.request("POST", "/", make_json_body([label, "z"]))
        wait_until(lambda expected=request_count: label_sets._waiter_counts.total() == expected)
    for client in clients[1:3]:  # the only client of "b", and one of the two clients of "c"
        client.close()
    wait_until(lambda: len(label_sets) == label_sets._waiter_counts.total() == 2)
    blocker.released.set()
    for client in (clients[0], clients[3]):
        with contextlib.closing(client):
            assert client.getresponse().status == 200
    assert [config.labels[0].name for _, config, _ in blocker.calls] == ["a", "c"]


def count_stored_prompts(cache_directory):
    with contextlib.closing(sqlite3.connect(cache_directory / "prompts" / "store.sqlite")) as connection:
        return connection.execute("SELECT count(*) FROM keys").fetchone()[0]


def test_new_label_set_does_not_block_requests_and_cache_is_bounded(start_server, block_method, session_cache):
    port, service = start_server(label_sets=2)
    blocker = block_method(LabelSets, "_build_classifier")
    initial_prompt_count = count_stored_prompts(session_cache)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(send_request, port, make_json_body(["new", "labels"]))
        blocker.entered.wait(60)
        assert send_request(port, IMAGE_BYTES)[0] == 200
        blocker.released.set()
        assert future.result()[0] == 200
    for label in "ababc":
        assert send_request(port, make_json_body([label, "z"]))[0] == 200
    assert len(blocker.calls) == 4
    assert len(service.label_sets) == 2
    assert count_stored_prompts(session_cache) == initial_prompt_count > 0
