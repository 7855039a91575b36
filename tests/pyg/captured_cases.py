"""Comparing a captured layer with the same layer as PyG runs it."""

import contextlib
import copy
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from graphfuse._core import outcomes
from graphfuse.pyg._captured import capture

NODES, EDGES, WIDTH, FEATURES = 50, 600, 16, 5
FUSED, IN_CHUNKS, AS_IT_WAS = {"fused"}, {"in chunks"}, {"as it was"}


def inputs(nodes=NODES, edges=EDGES, width=WIDTH):
    """The last nodes have no edges."""

    def learnt(*shape):
        return torch.randn(*shape, dtype=torch.float64).requires_grad_()

    return SimpleNamespace(
        x=learnt(nodes, width),
        index=torch.randint(nodes - 2, (2, edges)),
        attr=learnt(edges, FEATURES),
        wide=learnt(edges, width),
        weight=torch.rand(edges, dtype=torch.float64).requires_grad_(),
        kind=torch.randint(3, (edges,)),
        pos=learnt(nodes, 3),
    )


def captured(layer):
    """A copy that is captured, even if it has a drop-in."""
    capture(ours := copy.deepcopy(layer))
    return ours


@contextlib.contextmanager
def listening():
    """Collects how each piece of work ran."""
    hows = set()
    with outcomes.heard_by(lambda how, why, subject: hows.add(how)):
        yield hows


def results(layer, call, data):
    """The outputs of call(layer, data), and every gradient."""
    torch.manual_seed(1)
    outs = [x for x in tree_leaves(call(layer, data)) if x is not None]
    leaves = [x for x in (*vars(data).values(), *layer.parameters()) if x.requires_grad]
    sum(x.sin().sum() for x in outs).backward()
    found = [*(x.detach() for x in outs), *(x.grad for x in leaves)]
    for x in leaves:
        x.grad = None
    return found


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert type(ours) is type(theirs)
        if theirs is not None:
            scale = max(float(theirs.abs().max()), 1)
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9 * scale)


def check(layer, call, data=None, ours=None):
    """Returns how the captured layer ran."""
    data, layer = data or inputs(), layer.double()
    ours = captured(layer) if ours is None else ours
    expected = results(layer, call, data)
    with listening() as hows:
        assert_same(results(ours, call, data), expected)
    return hows


class Allocations(TorchDispatchMode):
    """The most elements that any op has allocated."""

    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if not (op.is_view or op._schema.is_mutable):
            sizes = [x.numel() for x in tree_leaves(out) if isinstance(x, torch.Tensor)]
            self.largest = max(self.largest, 0, *sizes)
        return out
