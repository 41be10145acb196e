"""Asynchronous copies between the host and a device."""

from collections.abc import Sequence

import torch
from torch import Tensor


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Enqueue a copy of `tensor` to `device`. It goes through pinned memory, because a pageable copy synchronizes."""
    return (tensor.pin_memory() if tensor.is_cpu and device.type == "cuda" else tensor).to(device, non_blocking=True)


def make_index(rows: Sequence[int], device: torch.device) -> Tensor:
    """Return `rows` as an int64 tensor on `device`. Indexing with the list itself would synchronize."""
    return copy_to_device(torch.tensor(rows, dtype=torch.int64), device)


class AsyncHostCopy:
    """A copy of some tensors to the host, enqueued on the current stream."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._event = torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None

    def read(self) -> list[Tensor]:
        """Return the host tensors. This waits for the copy, but not for work that was enqueued after it."""
        if self._event:
            self._event.synchronize()
        return self._copies
