"""Builds the ONNX model of a classifier, from the image graph and the head that the runtime itself uses."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from dop_export.classifier_graph import INPUT_NAME, compose_classifier
from dop_export.onnx_graph import FP8_OPSET, OPSET, export_onnx
from dop_rt.bundle.artifact_cache import EncoderArtifacts
from dop_rt.classifier import Classifier
from dop_rt.data.crops import MAX_CENTRE_CROP_ASPECT_RATIO
from dop_rt.engines.base import ExecutionTarget
from dop_rt.errors import UsageError
from dop_rt.models.layers import DTYPES
from dop_rt.models.preprocess import Preprocess

_EXAMPLE_BATCH_SIZE = 2  # torch would specialize a batch axis of size 1
_LEVEL_COUNT = 256  # of a uint8 channel


class _Normalizer(nn.Module):
    """Normalizes by table lookup. An engine would reorder the arithmetic, and int8 amplifies the changed rounding."""

    def __init__(self, preprocess: Preprocess, dtype: torch.dtype) -> None:
        super().__init__()
        grey_ramp = np.arange(_LEVEL_COUNT, dtype=np.uint8).repeat(3).reshape(1, _LEVEL_COUNT, 3)
        self._table = torch.from_numpy(preprocess.normalize(grey_ramp)).flatten().to(dtype)  # channel by channel
        self._channel_offsets = _LEVEL_COUNT * torch.arange(3.0).view(3, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.float().permute(0, 3, 1, 2)  # TensorRT supports no operator on uint8 except a cast to float
        return self._table.index_select(0, (pixels + self._channel_offsets).int().flatten()).view(pixels.shape)


class Scorer(nn.Module):
    """Maps image embeddings [B, D] to the scores [B, M] that `classifier` gives them without refinement."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self._head = classifier.pipeline.head

    def forward(self, embeddings: Tensor) -> Tensor:
        return self._head.compute_scores(self._head.compute_state(embeddings))


def describe_classifier(classifier: Classifier) -> dict[str, str]:
    """Return what a program needs to prepare images and to interpret scores. Only strings are not JSON."""
    preprocess, output = classifier.backbone.preprocess, classifier.config.output
    return {
        "labels": json.dumps(classifier.labels),
        "size": str(preprocess.size),
        "resize_mode": preprocess.resize_mode,
        "interpolation": preprocess.interpolation,
        "max_crop_aspect_ratio": str(MAX_CENTRE_CROP_ASPECT_RATIO),
        "multi_label": json.dumps(output.multi_label),
        "min_score": str(output.thresholds.default_min_score),
        "min_scores": json.dumps(output.thresholds.get_min_scores(classifier.labels)),
        "backbone": classifier.backbone.name,
    }


def build_classifier_model(classifier: Classifier, target: ExecutionTarget) -> onnx.ModelProto:
    """Return the model of `classifier`, which runs on the CPU, with its image encoder in `target`'s precision.

    Raises:
        UsageError: The weights exceed the size limit of a self-contained ONNX file.
    """
    backbone = classifier.backbone
    encoder_path = EncoderArtifacts(backbone.artifacts, "image").get_onnx_path(target.precision, target.approximate)
    size, opset = backbone.preprocess.size, FP8_OPSET if target.precision == "fp8" else OPSET
    normalizer = _Normalizer(backbone.preprocess, DTYPES.get(target.precision, torch.float32))
    images = torch.zeros(_EXAMPLE_BATCH_SIZE, size, size, 3, dtype=torch.uint8)
    embeddings = torch.zeros(_EXAMPLE_BATCH_SIZE, backbone.width)
    with TemporaryDirectory() as directory:
        normalizer_path, head_path = Path(directory, "normalizer.onnx"), Path(directory, "head.onnx")
        export_onnx(normalizer, [images], {INPUT_NAME: ["batch"]}, normalizer_path, opset=opset)
        export_onnx(Scorer(classifier), [embeddings], {"embeddings": ["batch"]}, head_path, opset=opset)
        model = compose_classifier(normalizer_path, encoder_path, head_path, describe_classifier(classifier))
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > onnx.checker.MAXIMUM_PROTOBUF:
        raise UsageError(f"{backbone.name} in {target.precision} exceeds ONNX's 2 GiB limit; use a lower --precision")
    return model
