"""Sums over all nodes of a group, split into runs of a fixed order and bounded length."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Runs(NamedTuple):
    """`num_runs` consecutive stretches of a list of `num_items` rows."""

    num_runs: int
    num_items: int
    bounds: Tensor | None = None  # [num_runs + 1]; None for stretches of `span`
    span: int = 0
    skipped: Tensor | None = None  # [num_runs]: the items before each stretch that are in none
    ids: Tensor | None = None  # the list; None for 0, 1, 2, ...


def group_runs(ids: Tensor | None, num_groups: int, num_nodes: int, span: int) -> list[Runs]:
    """The one or two levels of runs that reduce N rows to one for each group.

    The first level has at most `span` rows to a run. Its size is known without asking the device:
    the rows, sorted by group, are cut wherever a group starts and at every multiple of `span`.
    """
    spans = -(-num_nodes // span)
    if ids is None:
        first = Runs(spans, num_nodes, span=span)
        return [first] if spans == 1 else [first, Runs(1, spans, span=spans)]
    ids, order = ids.sort(stable=True)
    group = torch.arange(num_groups + 1, device=ids.device)
    starts = torch.searchsorted(ids, group)
    if spans == 1:
        return [Runs(num_groups, num_nodes, starts, ids=order)]
    cuts = torch.cat([starts, torch.arange(0, num_nodes, span, device=ids.device)]).sort().values
    first_runs = group + (starts + span - 1) // span
    return [
        Runs(num_groups + spans, num_nodes, cuts, ids=order),
        Runs(num_groups, num_groups + spans, first_runs),
    ]


@triton.jit
def locate_run(
    run: tl.tensor,
    num_runs: tl.tensor,
    num_items: tl.tensor,
    span: tl.tensor,
    bounds: tl.tensor,
    skipped: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The start and length of each `run`. Runs past the last are empty."""
    if bounds is not None:
        start = tl.load(bounds + run, run < num_runs, 0)
        end = tl.load(bounds + run + 1, run < num_runs, 0)
    else:
        start = run.to(tl.int64) * span
        if skipped is not None:
            start += tl.load(skipped + run, run < num_runs, 0)
        end = tl.where(run < num_runs, tl.minimum(start + span, num_items), start)
    return start, (end - start).to(tl.int32)
