"""A GPU's streams and free memory."""

from functools import cache

import torch

_STREAM_PRIORITIES = {"images": 0, "text": -1, "upload": -1, "graphs": -1}  # a lower value is a higher priority


@cache
def get_stream(device: torch.device, role: str) -> torch.cuda.Stream:
    """Return the process-wide stream of `device` for `role`: "images", "text", "upload" or "graphs".

    torch assigns streams round-robin from a pool of 32, so streams that were created on demand would alias each other.
    """
    return torch.cuda.Stream(device, _STREAM_PRIORITIES[role])


def get_free_memory(device: torch.device) -> int:
    """Return the free bytes on a CUDA `device`, including those that torch has reserved but not allocated."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
