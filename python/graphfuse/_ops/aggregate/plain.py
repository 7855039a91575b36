"""Any function of one edge, by torch's own ops on chunks of edges. Backward runs each chunk again.

This serves the devices that have no kernels, and the messages that the kernels lack.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.tensors import total_dtype
from ..._graph.degrees import degrees_of
from ..._graph.plain import bags_of
from ..._graph.structure import Structure
from .message.nodes import EDGE_IDS, Node, evaluate, in_order

# Of the widest value in a chunk: a CPU's should stay in cache, and a GPU's should fill the card.
_CPU_ELEMENTS, _GPU_ELEMENTS = 1 << 18, 1 << 24
_LONGEST_RUN = 512  # terms that are added in float32; a longer sum would drift


class Chunk(NamedTuple):
    """Some edges. Each field names, for each of them, a row of the inputs of that side."""

    source: Tensor
    target: Tensor
    edge: Tensor

    @staticmethod
    def of_all(edges: Tensor) -> "Chunk":
        return Chunk(edges[0], edges[1], torch.arange(edges.shape[1], device=edges.device))

    def gather(self, tensors: dict[Node, Tensor]) -> dict[Node, Tensor]:
        values = {
            leaf: x.index_select(0, getattr(self, leaf.side)) if leaf.side else x
            for leaf, x in tensors.items()
        }
        return values | {EDGE_IDS: self.edge}


def _chunks(structure: Structure, results: Sequence[Node]) -> Iterator[Chunk]:
    """By target, so that a chunk's targets are few and adjacent."""
    nodes, (order, sources, _) = in_order(results), bags_of(structure, False)
    # Every chunk pays for the gradient in each constant, so none should be smaller than those.
    elements = [torch.Size(node.shape).numel() for node in nodes if node.form.outer is None]
    most = max(_CPU_ELEMENTS if order.is_cpu else _GPU_ELEMENTS, 0, *elements)
    step = max(most // max(1, *(node.width for node in nodes if node.form.outer)), 1)
    for first in range(0, len(order), step):
        ids = order[first : first + step].long()
        targets = structure.edges[1].index_select(0, ids).long()
        yield Chunk(sources[first : first + step].long(), targets, ids)


def _zeros(
    structure: Structure, side: str | None, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """For sums over each node's edges, or without a side over the chunks."""
    is_long = side is None or degrees_of(structure)[side].largest > _LONGEST_RUN
    return structure.edges.new_zeros(
        shape,
        dtype=torch.promote_types(dtype, total_dtype(structure.edges.device)) if is_long else dtype,
    )


def _add_rows(total: Tensor, ids: Tensor, rows: Tensor) -> None:
    """Each device has one op for this that adds in a fixed order."""
    if total.is_cpu:
        total.index_add_(0, ids, rows.to(total.dtype))
    else:
        total.index_put_((ids,), rows.to(total.dtype), accumulate=True)


def forward(
    structure: Structure,
    results: Sequence[Node],
    sinks: Sequence[str],
    tensors: dict[Node, Tensor],
    dtype: torch.dtype,
) -> list[Tensor]:
    """What the kernels give for these sinks."""
    states = []
    for node, sink in zip(results, sinks, strict=True):
        if sink == "store":
            states.append(
                [structure.edges.new_empty(structure.edges.shape[1], node.width, dtype=dtype)]
            )
            continue
        sums = _zeros(structure, "target", (structure.size[1], node.width), dtype)
        states.append(
            [sums] if sink == "add_up" else [torch.full_like(sums, -torch.inf, dtype=dtype), sums]
        )
    for chunk in _chunks(structure, results):
        found = evaluate(results, chunk.gather(tensors), len(chunk.edge))
        for messages, sink, (out, *ties) in zip(found, sinks, states, strict=True):
            messages = messages.reshape(len(messages), out.shape[1])
            if sink == "store":
                out.index_copy_(0, chunk.edge, messages.to(dtype))
            elif sink == "maximum":
                is_tied = _raise_peaks(out, ties[0], chunk.target, messages.to(dtype))
                _add_rows(ties[0], chunk.target, is_tied)
            else:
                _add_rows(out, chunk.target, messages)
    return [x.to(dtype) for state in states for x in state]


def _raise_peaks(peaks: Tensor, ties: Tensor, targets: Tensor, messages: Tensor) -> Tensor:
    """Returns which messages tie. Only a chunk's first target can have had edges before."""
    before = peaks[first := targets[:1]]
    peaks.scatter_reduce_(0, targets[:, None].expand_as(messages), messages, "amax")
    reached = peaks.index_select(0, targets)
    ties[first] *= reached[:1] == before
    return torch.eq(messages, reached, out=reached)


def backward(
    structure: Structure,
    results: Sequence[Node],
    sinks: Sequence[str],
    tensors: dict[Node, Tensor],
    wanted: Sequence[Node],
    shares: Sequence[Tensor | None],
    peaks: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradients in the `wanted` leaves, from those in the results. A maximum has its peaks."""
    totals = [
        torch.zeros_like(tensors[leaf])
        if leaf.side == "edge"
        else _zeros(
            structure,
            leaf.side,
            tensors[leaf].shape,
            torch.promote_types(leaf.dtype, torch.float32),
        )
        for leaf in wanted
    ]
    tensors = {leaf: x.detach() for leaf, x in tensors.items()}
    unused = set[Node]()  # as in torch, a leaf that is only used detached gets no gradient
    for chunk in _chunks(structure, results):
        values = chunk.gather(tensors)
        inputs = [values[leaf].requires_grad_() for leaf in wanted]
        with torch.enable_grad():
            found = evaluate(results, values, len(chunk.edge))
        outputs, grads = [], []
        for messages, sink, share, peak in zip(found, sinks, shares, peaks, strict=True):
            if share is not None and messages.requires_grad:
                rows = chunk.edge if sink == "store" else chunk.target
                grad = share.index_select(0, rows).view(messages.shape)
                if peak is not None:
                    grad.masked_fill_(
                        messages < peak.index_select(0, chunk.target).view_as(grad), 0
                    )
                outputs.append(messages)
                grads.append(grad.to(messages.dtype))
        if not outputs:
            return [None] * len(wanted)
        parts = torch.autograd.grad(outputs, inputs, grads, allow_unused=True)
        for leaf, total, part in zip(wanted, totals, parts, strict=True):
            if part is None:
                unused.add(leaf)
            elif leaf.side == "edge":
                total.index_copy_(0, chunk.edge, part)
            elif leaf.side:
                _add_rows(total, getattr(chunk, leaf.side), part)
            else:
                total += part.to(total.device)
    pairs = zip(wanted, totals, strict=True)
    return [None if leaf in unused else total.to(tensors[leaf]) for leaf, total in pairs]
