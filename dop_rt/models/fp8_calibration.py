"""Select the layers of an image tower that run in fp8, and the scales of their inputs."""

from functools import partial

import torch
from torch import Tensor, nn

from dop_rt.models.fp8 import InputScales, compute_scale, quantize_tower
from dop_rt.models.layers import Block, Linear

_HEADROOM = 2  # an input saturates only above this multiple of its calibrated maximum
_MAX_COSINE_DISTANCE = 1e-3  # from the fp32 embedding, that one block or one layer may cause by itself
_SIZE_MULTIPLE = 16  # fp8 kernels require it of both dimensions of a weight
_SENSITIVITY_IMAGE_COUNT = 2  # each costs a forward pass for every block


def _list_eligible_layers(block: Block, block_name: str) -> dict[str, Linear]:
    return {
        name: layer
        for name, layer in block.named_modules(prefix=block_name)
        if isinstance(layer, Linear) and all(size % _SIZE_MULTIPLE == 0 for size in layer.weight.shape)
    }


def _measure_input_scales(tower: nn.Module, layers: dict[str, Linear], pixels: Tensor) -> tuple[InputScales, Tensor]:
    """Return the input scale of each of `layers`, and the embeddings of `pixels`."""
    input_scales = {}

    def record_scale(name: str, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        input_scales[name] = compute_scale(_HEADROOM * inputs[0].abs().max().item())

    hooks = [layer.register_forward_pre_hook(partial(record_scale, name)) for name, layer in layers.items()]
    embeddings = tower(pixels)
    for hook in hooks:
        hook.remove()
    return input_scales, embeddings


@torch.no_grad()
def calibrate_fp8(tower: nn.Module, pixels: Tensor) -> InputScales:
    """Return the input scales of the linear layers in the `Block`s of `tower` that tolerate fp8.

    Each block is quantized by itself. If that moves the embeddings by more than `_MAX_COSINE_DISTANCE`, each of its
    layers is tested in the same way. A layer's own output error does not predict this: later layers amplify some errors
    a hundred times more than others.

    Args:
        tower: An fp32 image tower, which is unchanged on return.
        pixels: Normalized calibration images [B, 3, size, size].
    """
    blocks = [_list_eligible_layers(block, name) for name, block in tower.named_modules() if isinstance(block, Block)]
    layers = {name: layer for block_layers in blocks for name, layer in block_layers.items()}
    input_scales, embeddings = _measure_input_scales(tower, layers, pixels)

    def is_accurate_in_fp8(*names: str) -> bool:
        quantize_tower(tower, {name: input_scales[name] for name in names})
        cosines = (tower(pixels[-_SENSITIVITY_IMAGE_COUNT:]) * embeddings[-_SENSITIVITY_IMAGE_COUNT:]).sum(-1)
        for name in names:
            tower.set_submodule(name, layers[name])
        return 1 - cosines.mean().item() <= _MAX_COSINE_DISTANCE

    selected_names: list[str] = []
    for block_layers in blocks:
        selected_names += (
            block_layers if is_accurate_in_fp8(*block_layers) else filter(is_accurate_in_fp8, block_layers)
        )
    return {name: input_scales[name] for name in selected_names}
