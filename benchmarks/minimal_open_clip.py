"""A minimal open_clip script that prints the label of each image."""

import argparse

import open_clip
import torch
from PIL import Image

from benchmarks.reference_clip import load_tokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("architecture")
parser.add_argument("weights")
parser.add_argument("image")
parser.add_argument("labels", nargs="+")
parser.add_argument("--extra-image", dest="extra_images", action="append", default=[])
parser.add_argument("--device", default="cpu")
parser.add_argument("--model-config", help="The JSON file of an architecture that open_clip does not include.")
args = parser.parse_args()

if args.model_config:
    open_clip.add_model_config(args.model_config)
model, _, preprocess = open_clip.create_model_and_transforms(args.architecture, args.weights, device=args.device)
token_ids = load_tokenizer(args.architecture)([f"a photo of a {label}." for label in args.labels])
pixels = torch.stack([preprocess(Image.open(path)) for path in (args.image, *args.extra_images)])
with torch.inference_mode():
    image_features = model.eval().encode_image(pixels.to(args.device), normalize=True)
    text_features = model.encode_text(token_ids.to(args.device), normalize=True)
    for label_index in (image_features @ text_features.T).argmax(-1).tolist():
        print(args.labels[label_index])
