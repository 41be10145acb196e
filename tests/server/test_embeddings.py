"""`POST /v1/embeddings`, through OpenAI's client, and `Classifier.embed_text`."""

import base64
import json

import numpy as np
import openai
import pytest
from PIL import Image

from dop_rt import Classifier, DopError
from tests.helpers import LABELS, encode_image, make_test_image
from tests.server.client import IMAGE_BYTES, send_request

TEXTS = ["a red bicycle", "a red bicycle in the rain", "Café & crème", "a red bicycle"]


def make_data_uri(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def make_client(port, token="unused"):
    http_client = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=token, max_retries=0, http_client=http_client)


def test_embed_text_matches_open_clip(backbone_and_reference):
    backbone, reference = backbone_and_reference
    classifier = Classifier(LABELS, backbone, method="ensemble")
    texts = [*TEXTS, *(f"item {index}" for index in range(130))]
    embeddings = classifier.embed_text(iter(texts))
    assert embeddings.dtype == np.float32
    np.testing.assert_allclose(embeddings, reference.encode_text(texts), atol=1e-5)
    assert classifier.embed_text([]).shape == (0, backbone.width)
    for invalid_texts, expected_message in [("a dog", "in a list"), (["a", None], "text 1 must be a string")]:
        with pytest.raises(DopError, match=expected_message):
            classifier.embed_text(invalid_texts)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_openai_client_receives_embeddings_of_python_api(start_server, fp32_backbone, options):
    port, _ = start_server(default_labels=[])
    classifier, images = Classifier(LABELS, fp32_backbone), [encode_image(make_test_image(seed)) for seed in range(5)]
    with make_client(port) as client:
        for inputs, modality, expected in [
            (TEXTS, "text", classifier.embed_text(TEXTS)),
            (TEXTS[0], "text", classifier.embed_text(TEXTS[:1])),
            (list(map(make_data_uri, images)), "image", classifier.embed(images)),
        ]:
            response = client.embeddings.create(
                model=fp32_backbone.name, input=inputs, extra_body={"modality": modality}, **options
            )
            assert [entry.index for entry in response.data] == list(range(len(expected)))
            np.testing.assert_allclose([entry.embedding for entry in response.data], expected, atol=1e-5)
            assert response.model == fp32_backbone.name
            assert (response.usage.total_tokens > 0) == (modality == "text")


def test_invalid_embedding_request_returns_status_and_cause(start_server):
    port, _ = start_server(max_inputs=2, max_megapixels=1, max_body_mb=0.1)
    image, large_image = make_data_uri(IMAGE_BYTES), make_data_uri(encode_image(Image.new("1", (2000, 2000))))
    for body, expected_status, expected_message in [
        ({"input": []}, 400, "has 0 inputs"),
        ({"input": list("abc")}, 400, "--max-inputs"),
        ({"input": [1, 2]}, 400, "input.0"),
        ({"input": ["a", " "]}, 400, "text 1 is empty"),
        ({"input": "x " * 90}, 400, "tokens too long"),
        ({"input": "x" * 501}, 400, "limit is 500"),
        ({"input": "x" * 200_000}, 413, "0.1 MB"),
        ({"input": "a", "model": "text-embedding-3-small"}, 400, "only one model"),
        ({"input": "a", "dimensions": 3}, 400, "cannot be truncated"),
        ({"input": "a", "size": 3}, 400, "unknown field size; the fields are input"),
        ({"input": image}, 400, "modality"),
        ({"input": f"http://127.0.0.1:{port}/info", "modality": "image"}, 400, "no URL or path"),
        ({"input": [image, large_image], "modality": "image"}, 413, "image 1:"),
    ]:
        status, response = send_request(port, json.dumps(body), "/v1/embeddings")
        assert status == expected_status, response
        assert expected_message in response["error"]["message"]


def test_access_rules_apply_to_embeddings(start_server, fp32_backbone):
    port, _ = start_server("secret")
    with make_client(port, "wrong") as client, pytest.raises(openai.AuthenticationError, match="invalid token"):
        client.embeddings.create(model=fp32_backbone.name, input="a")
    with make_client(port, "secret") as client:
        assert len(client.embeddings.create(model=fp32_backbone.name, input="a").data) == 1
    port, _ = start_server()
    assert send_request(port, '{"input": "a"}', "/v1/embeddings", Origin="http://other.example")[0] == 403
