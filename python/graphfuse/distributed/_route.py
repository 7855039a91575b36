"""Rows that travel between ranks, and the one differentiable exchange of them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.ranks import Ranks


class Route(NamedTuple):
    """The next `sent[r]` of a tensor's `rows` go to rank r, and `received[r]` come from there."""

    ranks: Ranks
    rows: Tensor
    num_rows: int  # of that tensor
    sent: list[int]
    received: list[int]

    def send(self, chosen: Tensor) -> Tensor:
        """`chosen` has one row for each of `rows`."""
        return self.ranks.exchange(chosen, self.sent, self.received)

    def add_back(self, arrived: Tensor, total: Tensor) -> None:
        """The transpose: add each row that has arrived to the row of `total` that it came from."""
        returned = self.ranks.exchange(arrived, self.received, self.sent)
        # One rank at a time: its rows are distinct, so even a GPU adds in a fixed order.
        for rows, values in zip(self.rows.split(self.sent), returned.split(self.sent), strict=True):
            total.index_add_(0, rows, values)

    def carry(self, x: Tensor, backwards: bool = False) -> Tensor:
        """What arrives if the rows of x are sent, or else are added back. Gradients follow."""
        return _Exchange.apply(x, self, backwards)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, route: Route, backwards: bool) -> Tensor:
        ctx.route, ctx.backwards = route, backwards
        if not backwards:
            return route.send(x.index_select(0, route.rows))
        total = x.new_zeros(route.num_rows, *x.shape[1:])
        route.add_back(x.contiguous(), total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.route.carry(grad, not ctx.backwards), None, None
