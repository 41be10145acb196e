"""A plain FastAPI wrapper of open_clip, as the baseline of `benchmarks.server_load`."""

import argparse
import asyncio
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import torch
import uvicorn
from fastapi import FastAPI, Request
from PIL import Image

from benchmarks.reference_clip import ReferenceClip

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("architecture")
parser.add_argument("weights")
parser.add_argument("labels", nargs="+")
args = parser.parse_args()

has_bf16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
dtype = torch.bfloat16 if has_bf16 else torch.float32
model = ReferenceClip.load(args.architecture, args.weights, torch.device("cpu"), dtype)
label_embeddings = model.encode_text([f"a photo of a {label}." for label in args.labels])
executor = ThreadPoolExecutor(1)  # concurrent calls would oversubscribe the cores that torch already uses
app = FastAPI()


def compute_scores(data: bytes) -> dict[str, float]:
    embedding = model.encode_image(model.preprocess(Image.open(BytesIO(data)))[None])[0]
    return dict(zip(args.labels, (model.scale * label_embeddings @ embedding).softmax(0).tolist(), strict=True))


@app.post("/")
async def classify_image(request: Request) -> dict[str, float]:
    return await asyncio.wrap_future(executor.submit(compute_scores, await request.body()))


with socket.create_server(("127.0.0.1", 0)) as listener:
    print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
