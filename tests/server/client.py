"""A minimal HTTP client for the servers that the tests start on loopback."""

import base64
import contextlib
import http.client
import json

from urllib3 import encode_multipart_formdata

from tests.helpers import encode_image, make_test_image

IMAGE_BYTES = encode_image(make_test_image(0))


def send_request(port, body=None, path="/", **headers):
    """Send a GET request, or a POST request if there is a `body`. Return the status code and the parsed response."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        text = response.read().decode()
    return response.status, json.loads(text) if "json" in response.headers["content-type"] else text


def send_form(port, *fields, path="/"):
    body, content_type = encode_multipart_formdata(fields)
    return send_request(port, body, path, **{"Content-Type": content_type})


def make_json_body(labels, image=IMAGE_BYTES, **parameters):
    """Return a JSON request body. An `image` of type bytes is base64-encoded; a string is sent unchanged."""
    inputs = base64.b64encode(image).decode() if isinstance(image, bytes) else image
    return json.dumps({"inputs": inputs, "parameters": {"candidate_labels": labels, **parameters}})
