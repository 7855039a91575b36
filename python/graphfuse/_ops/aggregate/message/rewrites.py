"""Moving work from the edges to the nodes, where there is less of it."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...._core import checks
from ...._core.tensors import compute_dtype
from ...._graph.degrees import Degrees
from .nodes import Node, aten, call, cast, evaluate, in_order, is_view, leaf, uncast

MOST_NARROW = 32  # edge features that the kernels project, or that are prepared for all edges
_MOST_COORDINATES = 8

Store = Callable[[Node], Tensor]


class Linear(NamedTuple):
    """x @ matrix + bias, for a matrix and a bias that are the same on every edge."""

    x: Node
    matrix: Tensor
    bias: Tensor | None

    @staticmethod
    def of(node: Node) -> "Linear | None":
        if node.op not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            return None
        *bias, x, matrix = node.args
        if any(one.form.outer for one in (*bias, matrix)) or not x.has_edges_first:
            return None
        return Linear(x, matrix.tensor, bias[0].tensor if bias else None)


def last_linear(node: Node) -> Linear | None:
    """A linear map that can follow a sum of messages, and is not better taken before it."""
    linear = Linear.of(node)
    if linear is None or linear.x.side in ("source", "target"):
        return None
    return None if uncast(linear.x).op is aten.cat.default else linear


def with_linear_maps_spread(results: Sequence[Node], store: Store) -> list[Node]:
    """W cat(a, b) becomes W_a a + W_b b, and W (a + b) becomes W a + W b, where those can move.

    `store` computes a narrow value for every edge, which the kernels can then project.
    """
    new: dict[Node, Node] = {}
    for node in in_order(results):
        new[node] = _spread(node.with_parents(new.__getitem__), store)
    return [new[node] for node in results]


def _spread(node: Node, store: Store) -> Node:
    if len(node.sides) < 2 or (linear := Linear.of(node)) is None:
        return node
    wide = compute_dtype(node.dtype)
    matrices: dict[Node, Tensor] = {}
    terms = _terms(linear.x, linear.matrix.to(wide))
    alone = {x for x, _ in terms}
    for whole, block in terms:
        # W a - W b would lose the digits that a - b keeps, as between far points that lie close
        # together. Where a or b is a term anyway, the sum is rounded that coarsely in any case.
        parts = [uncast(x) for x in whole.parents] if _is_sum(whole, aten.sub.Tensor) else []
        if alone.intersection(parts):
            pairs = [(parts[0], block), (parts[1], -block)]
        elif parts and whole.width <= _MOST_COORDINATES and whole.dtype in checks.FEATURE_DTYPES:
            pairs = [(leaf(store(whole), "edge"), block)]
        else:
            pairs = [(whole, block)]
        for x, matrix in pairs:
            matrices[x] = matrices[x] + matrix if x in matrices else matrix
    if all(x in alone and x.side not in ("source", "target") for x in matrices):
        return node

    def add_term(total: Node | None, x: Node) -> Node:
        product = cast(x, wide), leaf(matrices[x])
        return (
            call(aten.addmm.default, total, *product) if total else call(aten.mm.default, *product)
        )

    # Each end's terms are added up first, so that their sum is one function of that end.
    bias, total = None if linear.bias is None else leaf(linear.bias.to(wide)), None
    for side in ("source", "target"):
        if own := [x for x in matrices if x.side == side]:
            part = functools.reduce(add_term, own[1:], add_term(None if total else bias, own[0]))
            total = call(aten.add.Tensor, total, part) if total else part
    for x in (x for x in matrices if x.side not in ("source", "target")):
        total = add_term(total or bias, x)
    assert total is not None
    return cast(total, node.dtype)


def _terms(x: Node, matrix: Tensor) -> list[tuple[Node, Tensor]]:
    """Pairs whose products add up to x @ matrix."""
    x = uncast(x)
    if x.op is aten.select.int and x.args[1] == 1 and _is_cat_of_columns(whole := x.args[0]):
        x = call(aten.cat.default, [call(x.op, part, *x.args[1:]) for part in whole.parents], -1)
    parts = x.parents if len(x.sides) > 1 and all(one.has_edges_first for one in x.parents) else []
    if parts and x.op is aten.cat.default:
        blocks = matrix.split([part.width for part in parts])
        return [term for pair in zip(parts, blocks, strict=True) for term in _terms(*pair)]
    if _is_sum(x, aten.add.Tensor) and all(part.op is not aten.neg.default for part in parts):
        terms = _terms(parts[0], matrix) + _terms(parts[1], matrix)
        if all(len(part.sides) < 2 for part, _ in terms):
            return terms
    return [(x, matrix)]


def _is_sum(x: Node, op: object) -> bool:
    """Of two floating-point tensors of one shape, from different sides."""
    is_alike = [part.shape for part in x.parents] == [x.shape] * 2 and x.dtype.is_floating_point
    return x.op is op and not x.kwargs and is_alike and len(x.sides) > 1 and x.has_edges_first


def _is_cat_of_columns(x: Node) -> bool:
    is_cat = x.op is aten.cat.default and len(x.shape) == 3
    return is_cat and all(part.shape[:2] == x.shape[:2] for part in x.parents)


def hoisted(results: Sequence[Node], degrees: dict[str, Degrees]) -> list[Node]:
    """Each function of one end becomes a leaf, and so does each narrow one of the edge features."""
    nodes = in_order(results)
    given = sum(node.width for node in nodes if node.op is None and node.side == "edge")
    is_alias: dict[Node, bool] = {}
    is_narrow: dict[Node, bool] = {}
    for node in nodes:
        is_part = is_view(node.op) and node.width <= node.parents[0].width
        is_alias[node] = node.op is None or (is_part and is_alias[node.parents[0]])
        fits = node.width <= min(given, MOST_NARROW) and all(is_narrow[x] for x in node.parents)
        is_narrow[node] = is_alias[node] or fits
    moving, needed = set[Node](), set(results)
    for node in reversed(nodes):
        stays = node.side == "edge" and (not is_narrow[node] or uncast(node) is not node)
        if node in needed and node.op and node.side and node.has_edges_first and not stays:
            moving.add(node)
        elif node in needed:
            needed.update(node.parents)

    known: dict[str | None, dict[Node, Tensor]] = defaultdict(dict)
    new: dict[Node, Node] = {}
    for node in filter(needed.__contains__, nodes):
        if node not in moving:
            new[node] = node.with_parents(new.__getitem__)
            continue
        values = {} if is_alias[node] else known[node.side]
        inputs = {x: x.tensor for x in in_order([node]) if x.side and x.tensor is not None}
        if node.side in degrees and not is_alias[node]:
            ends = degrees[node.side]
            values.update(
                (x, _only_used(rows, ends)) for x, rows in inputs.items() if x not in values
            )
        new[node] = leaf(evaluate([node], values, len(next(iter(inputs.values()))))[0], node.side)
    return [new[node] for node in results]


def _only_used(x: Tensor, degrees: Degrees) -> Tensor:
    """A node without edges borrows the row of one that has some.

    Its own row might give 1 / 0 or the like. That NaN would reach the gradients, although no edge
    ever sees it.
    """
    if degrees.least > 0:
        return x
    is_used = degrees.counts.view(-1, *[1] * (x.dim() - 1)) > 0
    return torch.where(is_used, x, x[degrees.largest_node].detach())
