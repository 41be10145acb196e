"""The baselines of `benchmarks.gpu` (open_clip, TPT and plain DoP), and the inputs for its kernel benchmarks."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from benchmarks.baselines import Tpt, ZeroShot
from benchmarks.reference_clip import ReferenceClip
from benchmarks.reference_dop import ReferenceDop
from dop_kernels import Ops
from dop_kernels.augment import InputFormat
from dop_rt.models.layers import l2_normalize
from dop_rt.utils.cpu import get_cpu_count

_BATCH_SIZE = 128


class _ImageFileDataset(Dataset[Tensor]):
    def __init__(self, paths: Sequence[Path], preprocess: Any, dtype: torch.dtype) -> None:
        self._paths = paths
        self._preprocess = preprocess
        self._dtype = dtype

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Tensor:
        return self._preprocess(Image.open(self._paths[index])).to(self._dtype)


class OpenClipBaseline:
    """Tuned zero-shot open_clip: half-precision weights, cached label embeddings and one decode worker per core."""

    def __init__(self, clip: ReferenceClip, labels: Sequence[str], paths: Sequence[Path], compiled: bool) -> None:
        self._clip = clip
        self._label_embeddings = ZeroShot(clip, labels).class_features.to(clip.autocast_dtype)
        tower = copy.deepcopy(clip.model.visual).to(clip.autocast_dtype)
        self.batch_encoder = torch.compile(tower, dynamic=False) if compiled else tower
        self._single_image_encoder = torch.compile(tower, dynamic=False, mode="reduce-overhead") if compiled else tower
        loader_options: dict[str, Any] = {}
        if clip.device.type == "cuda":
            loader_options = {
                "num_workers": get_cpu_count(),
                "persistent_workers": True,
                "multiprocessing_context": "fork",
                "pin_memory": True,
            }
        self._loader = DataLoader(
            _ImageFileDataset(paths, clip.preprocess, clip.autocast_dtype), _BATCH_SIZE, **loader_options
        )

    @torch.no_grad()
    def _predict_batch(self, encoder: Any, pixels: Tensor) -> Tensor:
        embeddings = encoder(pixels.to(self._clip.device, self._clip.autocast_dtype, non_blocking=True))
        return (embeddings @ self._label_embeddings.T).argmax(-1)

    def classify_image(self, image: Any) -> int:
        """Return the label index for the uint8 array `image` [H, W, 3]."""
        pixels = self._clip.preprocess(Image.fromarray(image))[None]
        return int(self._predict_batch(self._single_image_encoder, pixels))

    def classify_files(self) -> list[int]:
        """Return the label index for every file in `paths`."""
        return torch.cat([self._predict_batch(self.batch_encoder, pixels) for pixels in self._loader]).tolist()


def make_multi_view_classifier(name: str, clip: ReferenceClip, labels: Sequence[str]) -> Callable[[Any], int]:
    """Return a function from a uint8 array [H, W, 3] to a label index. `name` is "TPT" or "plain DoP"."""
    method = Tpt(clip, labels) if name == "TPT" else ReferenceDop(clip, labels, ["photo", "sketch"])
    return lambda image: int(method(clip.encode_image(clip.make_views(Image.fromarray(image)))).argmax())


def iter_kernel_calls(ops: Ops, device: torch.device, label_count: int) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yield (name, call) for every kernel in `ops`, with the input shapes of one image under the `paper` method."""
    views = l2_normalize(torch.randn(1, 64, 512, device=device))
    label_embeddings = l2_normalize(torch.randn(1, label_count, 512, device=device))
    pixels = torch.randint(256, (227 * 227 * 3,), dtype=torch.uint8, device=device)
    images = torch.tensor([(0, 227, 227)] * 64, device=device)
    crops = torch.tensor([(10.0, 20.0, 190.0, 210.0, 1.0, 0.0)] * 64, device=device)
    input_format = InputFormat(224, [0.5] * 3, [0.5] * 3, torch.float16)
    tokens = views[:, 0]
    moments = tokens.new_zeros(2, *tokens.shape)
    yield "render_views", partial(ops.render_views, pixels, images, crops, input_format)
    yield "select_confident_views", partial(ops.select_confident_views, views, label_embeddings, 6, 100.0)
    yield "compute_mean_entropy", partial(ops.compute_mean_entropy, views[:, :6], label_embeddings, 100.0)
    yield "apply_adamw_step", partial(ops.apply_adamw_step, tokens, tokens, moments, 1, 5e-3)
