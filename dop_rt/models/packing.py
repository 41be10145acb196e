"""Pack prompts into rows of token slots for the text tower, storing each shared prefix once per row.

In a causal tower, prompts with a common prefix have identical activations over that prefix. A row therefore stores a
prefix tree of prompts in depth-first order. `reach[j]` is the exclusive end of slot j's subtree, so slot j is slot i
or an ancestor of it if and only if j <= i < reach[j]. A token that attends to these slots has the same context as in
the unpacked prompt. Any other tower takes one padded prompt per row.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Prompt = tuple[int, ...]
"""Token ids, from the start token to the end token."""

Synonyms = Sequence[Prompt]
"""Prompts whose embeddings are averaged and normalized into one embedding. Usually a single prompt."""

STYLE_TOKEN_ID = -1
"""The placeholder id that is replaced by a style token's embedding."""

TARGET_ROW_LENGTH = 128
"""The target row length. Longer rows duplicate fewer prefixes, but the cost of attention is quadratic in length."""

_ROW_SLACK = 16  # slots by which a row may exceed the mean row length


class PackedPrompts(NamedTuple):
    """G groups of M outputs, each with up to Y synonyms. A group has R rows of L slots and up to P prompts per row."""

    ids: Tensor  # [G, R, L], token ids
    positions: Tensor  # [G, R, L], each token's position in its prompt
    reach: Tensor  # [G, R, L], the exclusive end of each slot's subtree
    ends: Tensor  # [G, R, P], the slot at which each prompt is pooled, usually its end token
    order: Tensor  # [G, M, Y], the indices of each output's synonyms in the flattened `ends`, padded with R·P

    def to(self, device: torch.device) -> "PackedPrompts":
        return PackedPrompts(*(tensor.to(device) for tensor in self))

    def expand_groups(self, group_count: int) -> "PackedPrompts":
        """Broadcast a single group to `group_count` groups, without copying. No-op if G is already `group_count`."""
        return PackedPrompts(*(tensor.expand(group_count, *tensor.shape[1:]) for tensor in self))


class Padding(NamedTuple):
    """The padding for a tower whose output depends on the pad tokens, so that none of them can be dropped."""

    length: int  # of a padded prompt
    token_id: int  # of the pad token
    pools_last_slot: bool  # whether the tower pools the last slot instead of the end token


class _Row:
    """A prefix tree of prompts under construction, in depth-first order."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.reach: list[int] = []
        self.ends: list[tuple[int, int]] = []  # (slot, prompt index)
        self._path: list[int] = []  # the slots of the most recently added prompt

    def add_prompt(self, prompt_index: int, prompt: Prompt, prefix_length: int) -> None:
        """Append `prompt`, reusing the first `prefix_length` slots of the previous prompt."""
        start = len(self.ids)
        suffix = prompt[prefix_length:]
        self._path[prefix_length:] = range(start, start + len(suffix))
        self.ids += suffix
        self.positions += range(prefix_length, len(prompt))
        self.reach += [0] * len(suffix)
        for slot in self._path:
            self.reach[slot] = len(self.ids)
        self.ends.append((self._path[-1], prompt_index))


def _compute_common_prefix_length(first: Prompt, second: Prompt) -> int:
    mismatches = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(mismatches, min(len(first), len(second)))


def _build_prefix_tree_rows(prompts: Sequence[Prompt]) -> list[_Row]:
    sorted_indices = sorted(range(len(prompts)), key=prompts.__getitem__)
    prefix_lengths = [0, *(_compute_common_prefix_length(prompts[a], prompts[b]) for a, b in pairwise(sorted_indices))]
    token_count = sum(map(len, prompts)) - sum(prefix_lengths)
    # Balance the row lengths, so that the last row is not mostly padding.
    max_length = token_count // math.ceil(token_count / TARGET_ROW_LENGTH) + _ROW_SLACK
    rows = [_Row()]
    for index, prefix_length in zip(sorted_indices, prefix_lengths, strict=True):
        if rows[-1].ids and len(rows[-1].ids) + len(prompts[index]) - prefix_length > max_length:
            rows.append(_Row())
        rows[-1].add_prompt(index, prompts[index], prefix_length if rows[-1].ids else 0)
    return rows


def _build_padded_rows(prompts: Sequence[Prompt], padding: Padding) -> list[_Row]:
    rows = [_Row() for _ in prompts]
    for index, (row, prompt) in enumerate(zip(rows, prompts, strict=True)):
        row.add_prompt(index, (*prompt, *[padding.token_id] * (padding.length - len(prompt))), 0)
        if not padding.pools_last_slot:
            row.ends = [(len(prompt) - 1, index)]
    return rows


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def get_max_row_length(context_length: int) -> int:
    """Return an upper bound on the row length L for prompts of up to `context_length` tokens."""
    return max(TARGET_ROW_LENGTH + _ROW_SLACK, context_length)


def pack_prompts(
    groups: Sequence[Sequence[Synonyms]], padding: Padding | None = None, multiple: int = 1
) -> PackedPrompts:
    """Pack groups of prompts into the text tower's input tensors.

    Args:
        groups: G groups, each with the synonyms of M outputs.
        padding: The tokenizer's padding. If given, every prompt has a separate row and no prefix is shared.
        multiple: Round L and P up to a multiple of this, to reduce the number of distinct shapes.
            Ignored if `padding` is given.
    """
    group_rows = []
    for group in groups:
        prompts = [prompt for synonyms in group for prompt in synonyms]
        group_rows.append(_build_padded_rows(prompts, padding) if padding else _build_prefix_tree_rows(prompts))
    multiple = 1 if padding else multiple
    all_rows = [row for rows in group_rows for row in rows]
    row_count = max(map(len, group_rows))
    row_length = _round_up(max(len(row.ids) for row in all_rows), multiple)
    ends_per_row = _round_up(max(len(row.ends) for row in all_rows), multiple)

    ids, positions, reach = np.zeros((3, len(groups), row_count, row_length), np.int64)
    reach += np.arange(1, row_length + 1)  # an unused slot is visible only to itself
    ends = np.zeros((len(groups), row_count, ends_per_row), np.int64)
    synonym_counts = np.array([[len(synonyms) for synonyms in group] for group in groups])  # [G, M]
    prompt_counts = synonym_counts.sum(1)  # [G]
    end_indices = np.zeros((len(groups), prompt_counts.max()), np.int64)  # of each prompt, in the flattened `ends`
    for group_index, rows in enumerate(group_rows):
        for row_index, row in enumerate(rows):
            used_slots = (group_index, row_index, slice(len(row.ids)))
            ids[used_slots], positions[used_slots], reach[used_slots] = row.ids, row.positions, row.reach
            end_slots, prompt_indices = zip(*row.ends, strict=True)
            ends[group_index, row_index, : len(end_slots)] = end_slots
            end_indices[group_index, prompt_indices] = row_index * ends_per_row + np.arange(len(end_slots))

    synonym_mask = np.arange(synonym_counts.max()) < synonym_counts[..., None]
    prompt_mask = np.arange(prompt_counts.max()) < prompt_counts[:, None]
    order = np.full(synonym_mask.shape, row_count * ends_per_row, np.int64)
    order[synonym_mask] = end_indices[prompt_mask]
    return PackedPrompts(*map(torch.from_numpy, (ids, positions, reach, ends, order)))
