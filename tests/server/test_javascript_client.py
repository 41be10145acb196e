"""Hugging Face's JavaScript client, which is installed in a temporary directory."""

import json
import shutil
import subprocess

import pytest

from tests.helpers import LABELS
from tests.server.client import IMAGE_BYTES, make_json_body, send_request

CLIENT_SCRIPT = """
import { readFile } from "node:fs/promises";
import { InferenceClient } from "@huggingface/inference";

const [endpointUrl, labels] = process.argv.slice(1);
const client = new InferenceClient("hf_test", { endpointUrl });
const image = new Blob([await readFile("image.png")], { type: "image/png" });
const parameters = { candidate_labels: JSON.parse(labels) };
const responses = [
  await client.zeroShotImageClassification({ inputs: image, parameters }),
  await client.zeroShotImageClassification({ inputs: { image }, parameters }),
  await client.imageClassification({ inputs: image }),
];
const error = await client
  .zeroShotImageClassification({ inputs: new Blob([]), parameters })
  .catch((error) => error.message);
console.log(JSON.stringify({ responses, error }));
"""


@pytest.mark.skipif(not (shutil.which("node") and shutil.which("npm")), reason="this needs Node.js and npm")
def test_javascript_client_receives_scores_and_errors(start_server, tmp_path):
    npm_options = ["--prefix=.", "--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts", "--prefer-offline"]
    subprocess.run(["npm", "install", *npm_options, "@huggingface/inference"], cwd=tmp_path, check=True, timeout=120)
    (tmp_path / "image.png").write_bytes(IMAGE_BYTES)
    port, _ = start_server("hf_test")
    arguments = [f"http://127.0.0.1:{port}", json.dumps(LABELS)]
    command = ["node", "--input-type=module", "--eval", CLIENT_SCRIPT, *arguments]
    output = json.loads(subprocess.check_output(command, cwd=tmp_path, timeout=120))
    _, expected = send_request(port, make_json_body(LABELS), Authorization="Bearer hf_test")
    assert len(expected) == len(LABELS)
    # The server's own labels were encoded separately, so their scores may differ by rounding.
    assert output["responses"] == [[pytest.approx(entry, abs=1e-5) for entry in expected]] * 3
    assert "empty" in output["error"]


@pytest.mark.parametrize(
    ("inputs", "expected_message"),
    [({}, "inputs.image: Field required"), ({"image": 1}, "valid string"), ({"url": ""}, "unknown field inputs.url")],
)
def test_invalid_inputs_object_is_rejected(start_server, inputs, expected_message):
    port, _ = start_server()
    status, response = send_request(port, json.dumps({"inputs": inputs}))
    assert status == 400
    assert expected_message in response["error"]
