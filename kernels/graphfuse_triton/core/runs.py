"""Long sums, split into runs of a fixed order and bounded length."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfuse._graph.groups import Groups


class Runs(NamedTuple):
    """`num_runs` consecutive stretches of a list of `num_items` rows."""

    num_runs: int
    num_items: int
    bounds: Tensor | None = None  # [num_runs + 1]; None for stretches of `span`
    span: int = 0
    ids: Tensor | None = None  # the list; None for 0, 1, 2, ...


def even_runs(num_items: int, span: int) -> Runs:
    return Runs(-(-num_items // span), num_items, span=span)


def split_runs(starts: Tensor, num_items: int, span: int, ids: Tensor | None = None) -> list[Runs]:
    """The one or two levels of runs that reduce each stretch between `starts` to one row.

    The first level has at most `span` items to a run. Its size is known without asking the device:
    the items are cut wherever a stretch starts, and at every multiple of `span`.
    """
    stretches, spans, device = len(starts) - 1, -(-num_items // span), starts.device
    if spans == 1:
        return [Runs(stretches, num_items, starts, ids=ids)]
    # Both lists of cuts are sorted, so a cut's place among all of them is found by counting.
    counted = torch.arange(spans, device=device)
    first_runs = torch.arange(stretches + 1, device=device) + (starts + span - 1) // span
    places = counted + torch.searchsorted(starts, counted * span, right=True)
    cuts = starts.new_empty(stretches + spans + 1)
    cuts.scatter_(0, first_runs, starts).scatter_(0, places, counted * span)
    return [
        Runs(stretches + spans, num_items, cuts, ids=ids),
        Runs(stretches, stretches + spans, first_runs),
    ]


def group_runs(groups: Groups, num_nodes: int, span: int) -> list[Runs]:
    """`split_runs` over the rows of each of several groups. All spans share one sort."""

    def sort() -> tuple[Tensor, Tensor]:
        assert groups.ids is not None
        ids, order = groups.ids.sort(stable=True)
        return torch.searchsorted(ids, torch.arange(groups.size + 1, device=ids.device)), order

    starts, order = groups.memo.remember("triton", sort)
    return groups.memo.remember(
        ("triton", span), lambda: split_runs(starts, num_nodes, span, order)
    )


@triton.jit
def locate_run(
    run: tl.tensor, num_runs: tl.tensor, num_items: tl.tensor, span: tl.tensor, bounds: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The start and length of each `run`. Runs past the last are empty."""
    if bounds is not None:
        start = tl.load(bounds + run, run < num_runs, 0)
        end = tl.load(bounds + run + 1, run < num_runs, 0)
    else:
        start = run.to(tl.int64) * span
        end = tl.where(run < num_runs, tl.minimum(start + span, num_items), start)
    return start, (end - start).to(tl.int32)
