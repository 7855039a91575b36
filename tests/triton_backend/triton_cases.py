"""Every way that the kernels are called, written once for any back end.

The same calls are compared with the plain back end, run in shuffled order, and compiled.
"""

import os
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import pytest
import torch

from graphfuse._core import compat
from graphfuse._core.tensors import compute_dtype
from graphfuse._graph.groups import ONE_GROUP, Groups
from graphfuse._graph.structure import Adjacency, Structure, graph_kernels
from graphfuse._ops.attention.spec import Inputs, Settings, attention_kernels
from graphfuse._ops.dropout.spec import NO_EPILOGUE, Epilogue, dropout_kernels
from graphfuse._ops.edge_softmax.spec import edge_softmax_kernels
from graphfuse._ops.norm.spec import Grad, Known, NormOptions, norm_kernels
from graphfuse._ops.propagate.spec import Operator, Step, propagate_kernels
from graphfuse._ops.spmm.spec import Maxima, spmm_kernels

# Every test module here that needs no GPU imports this one first.
try:
    from graphfuse_triton.core import runtime
    from graphfuse_triton.core.config import CUDA, ROCM
except ImportError as error:
    if os.getenv("GRAPHFUSE_REQUIRE_BACKENDS") == "1":
        raise
    pytest.skip(f"triton back end: {error}", allow_module_level=True)


class Backend:
    """One back end's kernels of every family."""

    def __init__(self, name):
        self.graph, self.norm = graph_kernels[name], norm_kernels[name]
        self.propagate, self.dropout = propagate_kernels[name], dropout_kernels[name]
        self.spmm, self.attention = spmm_kernels[name], attention_kernels[name]
        self.edge_softmax = edge_softmax_kernels[name]

    def step(self, operator, z, **fields):
        """The result, and what the kernel returns."""
        out = z.new_empty(len(operator.row_scale), z.shape[1])
        return out, *self.propagate.step(operator, Step(z, out, **fields))

    def iterate(self, operator, x, coefficients, eps):
        return self.propagate.plan(operator, coefficients, eps, x)(x)

    def affine(self, x, affine):
        self.norm.affine(x, affine, out := torch.empty_like(x))
        return out


TRITON, PLAIN = Backend("triton"), Backend("torch")
OPTIONS = NormOptions(0.3, 0.5, 1e-5, True)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CARD = ROCM if torch.version.hip else CUDA

# A GPU's code paths at a size that the interpreter can afford: cut hubs, several tiles to a
# program, several programs, launches in parts, column slabs, and two levels of per-node sums.
MINIATURE = CARD._replace(
    gather_rows=16,
    neighbours=2,
    ways=2,
    gather_threads=256,
    head_threads=1024,
    head_programs=3,
    term_elements=4096,
    cache_bytes=8192,
    piece=8,
    small_edges=64,
    window=32,
    launch_programs=3,
    widest=64,
    stream_threads=64,
    stats_elements=16,
    column_run=8,
    node_run=8,
)


class Problem:
    """Random operands on a directed graph with a hub in each direction and an isolated node.

    With `exact`, the same rounded values are held in float64.
    """

    def __init__(self, num_nodes, width, dtype, device="cpu", *, exact=False):
        generator = torch.Generator().manual_seed(0)

        def draw(*shape, dtype=compute_dtype(dtype), low=-1.0):  # noqa: B008
            value = low + (1 - low) * torch.rand(shape, generator=generator, dtype=torch.float64)
            return value.to(dtype).to(device, torch.float64 if exact else dtype)

        edges = torch.randint(max(num_nodes - 1, 1), (2, 3 * num_nodes), generator=generator)
        edges[1, : num_nodes // 2] = 0
        edges[0, -(num_nodes // 2) :] = num_nodes // 3
        self.structure = Structure(edges.to(device, torch.int32), (num_nodes, num_nodes))
        if device != "meta":
            TRITON.graph.prepare(self.structure)
        self.weight = draw(edges.shape[1])
        self.x, self.h, self.grad = (draw(num_nodes, width, dtype=dtype) for _ in range(3))
        self.affine, self.vectors = draw(3, num_nodes), draw(5, num_nodes, low=0.1)
        self.draw = partial(draw, dtype=dtype)
        self.vectors[1:3, -1] = 0  # col_scale and diagonal
        self.seed = torch.tensor(2**61 + 0x9E3779B97F4A7C1, device=device)
        ids = torch.randint(4, (num_nodes,), generator=generator)
        self.groups = Groups(ids.masked_fill(ids == 1, 3).to(device), 5)  # 1 and 4 are empty

    def operator(self, *, weighted=False, rank_one=False, grouped=False):
        adjacency = Adjacency.of(self.structure, self.weight if weighted else None)
        row_scale, col_scale, diagonal, left, right = self.vectors
        operator = Operator(adjacency, False, 0.3, row_scale, col_scale, diagonal)
        if rank_one:
            operator = operator._replace(left=left / len(left), right=right)
        return operator._replace(groups=self.groups) if grouped else operator


def linear(backend, p):
    return backend.iterate(p.operator(), p.x, [0.1, 0.1, 0.1, 0.7], None)[:1]


def linear_with_everything(backend, p):
    operator = p.operator(weighted=True, rank_one=True).transpose()
    return backend.iterate(operator, p.x, [0.2, 0.0, -0.4, 0.7], 1e-5)


def every_step_forward(backend, p):
    operator = p.operator(rank_one=True)
    sums = backend.propagate.column_sums(p.x, operator.right, ONE_GROUP, p.affine)
    out, moments, _ = backend.step(
        operator, p.x, affine=p.affine, sums=sums, h=p.h, h_gain=0.1, eps=1e-5, power=0.6
    )
    return [sums, out, moments]


def every_step_backward(backend, p):
    operator = p.operator(weighted=True, rank_one=True, grouped=True).transpose()
    sums = backend.propagate.column_sums(p.grad, operator.right, p.groups)
    out, dots, _ = backend.step(operator, p.grad, sums=sums, dot_x=p.x, dot_moments=p.affine[:2])
    total = p.h.to(compute_dtype(p.h.dtype), copy=True)
    norm, dx = backend.norm.forward(p.x, None, Known(OPTIONS, ONE_GROUP)), p.grad.clone()
    backend.norm.backward(norm, Grad(dx, p.x, dx, total=total))
    return [sums, out, dots, total, dx]


def resnorm(backend, p, groups=ONE_GROUP, shift=True, epilogue=NO_EPILOGUE):
    y, dx = torch.empty_like(p.x), torch.empty_like(p.x)
    known = Known(OPTIONS._replace(shift=shift), groups, epilogue=epilogue)
    norm = backend.norm.forward(p.x, y, known)
    backend.norm.backward(norm, Grad(p.grad, p.x, dx))
    return [norm.moments, norm.summary, y, dx]


def grouped_resnorm(backend, p):
    return resnorm(backend, p, p.groups)


def unshifted_resnorm(backend, p):
    return resnorm(backend, p, shift=False)


def resnorm_with_epilogue(backend, p, activation="relu"):
    return resnorm(backend, p, epilogue=Epilogue(activation, 0.3, p.seed))


def resnorm_with_gelu(backend, p):
    return resnorm_with_epilogue(backend, p, "gelu")


def dropout(backend, p):
    y, dx, epilogue = torch.empty_like(p.x), torch.empty_like(p.x), Epilogue("elu", 0.3, p.seed)
    backend.dropout.dropout(epilogue, p.x, None, y)
    backend.dropout.dropout(epilogue, p.x, p.grad, dx)
    return [y, dx]


def rectifier(backend, p):
    y, dx, epilogue = torch.empty_like(p.x), torch.empty_like(p.x), Epilogue("relu", 0.3, p.seed)
    passes = p.x.new_empty((p.x.numel() + 31) // 32, dtype=torch.int32)
    backend.dropout.rectify(epilogue, p.x, passes, y, False)
    backend.dropout.rectify(epilogue, p.grad, passes, dx, True)
    return [y, dx]


def resnorm_across_ranks(backend, p):
    """With the summaries taken apart, so that ranks can add theirs."""
    kernels, dx = backend.norm, torch.empty_like(p.x)
    moments = kernels.moments(p.x, 1e-5)
    known = Known(OPTIONS, ONE_GROUP, moments, kernels.summarize(moments, ONE_GROUP))
    norm, dots = kernels.forward(p.x, None, known), kernels.row_dots(p.grad, p.x, moments)
    kernels.backward(norm, Grad(p.grad, p.x, dx, dots, kernels.summarize_grad(norm, dots)))
    return [norm.summary, backend.affine(p.x, norm.affine), dx]


def edge_values(backend, p):
    return [
        backend.graph.degrees(Adjacency.of(p.structure)),
        backend.graph.degrees(Adjacency.of(p.structure, p.weight)),
        backend.propagate.edge_dots(p.structure.edges, p.grad, p.x),
    ]


def spmm_sums(backend, p):
    adjacency = Adjacency.of(p.structure, p.weight)
    return [backend.spmm.add_up(adjacency, True, p.x, p.vectors[0])]


def spmm_maxima(backend, p):
    """The weights are powers of two, so that messages compare alike in every dtype."""
    adjacency = Adjacency.of(p.structure, (p.weight > 0).to(p.weight.dtype) * 2.5 - 0.5)
    out, peaks, ties = backend.spmm.maximum(adjacency, p.x, -1.0, True)
    operands = adjacency, p.x, p.grad.to(ties.dtype), Maxima(-1.0, peaks)
    gradients = backend.spmm.maximum_gradient(*operands), backend.spmm.weight_gradient(*operands)
    return [out, ties, *gradients]


def attention(backend, p, kind, heads, features=None, dropout=0.0, scores=False, for_attr=False):
    """Each head has the problem's width. Without `features` there is no edge term, and with 0 it
    is given as it is.

    A lone edge's gradient in its score cancels to 0, give or take a rounding of the size of `out`.
    So a node's gradients share a row with its `out`, and those in the parameters with the first's.
    """
    (nodes, width), edges = p.x.shape, len(p.weight)
    each = (heads,) if kind == "gat" else (heads, width)
    inputs = Inputs(
        value=p.draw(nodes, heads, width),
        source=None if kind == "gatv2" else p.draw(nodes, *each),
        target=p.draw(nodes, *each),
        att=p.draw(*each) if kind == "gatv2" else None,
        edge_attr=None if features is None else p.draw(edges, *([features] if features else each)),
        edge_proj=p.draw(features, *each) if features else None,
    )
    seeds = (p.seed, p.seed + 1) if dropout else (None, None)
    settings = Settings(kind, 0.25, dropout, seeds[0], dropout, seeds[1])
    problem = Adjacency.of(p.structure), inputs, settings
    out, found_scores, kept = backend.attention.forward(*problem, True, scores)
    grads = p.draw(*out.shape), p.draw(edges, heads).to(kept.out.dtype) if scores else None
    d = backend.attention.backward(*problem, kept, *grads, for_attr, bool(features))
    wide = kept.out.flatten(1)
    by_node = torch.cat([x.flatten(1).to(wide.dtype) for x in (wide, *d[:3]) if x is not None], 1)
    others = [x.view(1, -1).to(wide.dtype) for x in (found_scores, *d[3:]) if x is not None]
    return [out, by_node, *(torch.cat([wide[:1], x], 1) for x in others)]


def gat(backend, p):
    return attention(backend, p, "gat", heads=4)


def gatv2_with_features(backend, p):
    return attention(backend, p, "gatv2", heads=3, features=2, dropout=0.25)


def dot_with_learnt_features(backend, p):
    return attention(backend, p, "dot", heads=1, features=9, scores=True, for_attr=True)


def edge_softmax(backend, p):
    score, grad = (p.draw(len(p.weight), 3) for _ in range(2))
    return [backend.edge_softmax.softmax(Adjacency.of(p.structure), score, grad).view(1, -1)]


CALLS = [
    linear,
    linear_with_everything,
    every_step_forward,
    every_step_backward,
    resnorm,
    grouped_resnorm,
    unshifted_resnorm,
    resnorm_with_epilogue,
    resnorm_with_gelu,
    dropout,
    rectifier,
    resnorm_across_ranks,
    edge_values,
    spmm_sums,
    spmm_maxima,
    gat,
    gatv2_with_features,
    dot_with_learnt_features,
    edge_softmax,
]


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]

    @property
    def name(self):
        return self.kernel.fn.__name__

    @property
    def matrix_row_bytes(self):
        """Of the feature matrix that the launch reads, if there is one."""
        matrices = [self.arguments[n] for n in ("x", "z", "at_target") if n in self.arguments]
        return matrices[0][0].nbytes if matrices else None


@contextmanager
def recorded_launches(*, run):
    """The list of what the launchers launch. Without `run`, outputs are left unwritten."""
    launches, real_launch = [], runtime.launch

    def launch(kernel, grid, device, **arguments):
        launches.append(Launch(kernel, grid, arguments))
        if run:
            real_launch(kernel, grid, device, **arguments)

    # A check of unwritten values would fail by chance.
    check = compat.assert_on_device if run else lambda *_: None
    with patch.object(runtime, "launch", launch), patch.object(compat, "assert_on_device", check):
        yield launches
