"""Drawn inputs against the reference, and laws that need none.

GRAPHFUSE_TEST_EXAMPLES=5000 makes a long campaign of it.
"""

import contextlib
import os
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import graphfuse as gf
from support import DTYPES, TOLERANCE, assert_close, check_against_reference, features, random_edges

EXAMPLES = int(os.getenv("GRAPHFUSE_TEST_EXAMPLES", "300"))

seeds = st.integers(0, 2**16)
widths = st.sampled_from([2, 3, 5, 7, 8, 9, 16, 31, 33, 40, 47, 64, 65, 130])
fractions = st.sampled_from([0.0, 0.1, 0.5, 1.0])
norms = st.fixed_dictionaries({"e": fractions, "gamma": fractions, "shift": st.booleans()})


def holds_for(backend, **strategies):
    """Runs the decorated function at once, on fewer examples if the back end is a slow one."""
    examples = EXAMPLES // {"cpp": 1, "torch": 4, "triton": 25}[backend]
    seeded = settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda law: seeded(given(**strategies)(law))()


@st.composite
def graphs(draw, device):
    num_nodes = draw(st.sampled_from([1, 2, 5, 17, 64, 65, 300]))
    num_edges = draw(st.sampled_from([0, 1, 2 * num_nodes, 9 * num_nodes, 1500]))
    edges = random_edges(num_nodes, num_edges, seed=draw(seeds), device=device)
    if draw(st.booleans()):
        edges[draw(st.integers(0, 1)), : num_edges // 2] = 0  # a hub
    weight = None
    if draw(st.booleans()):
        weight = 1 + torch.linspace(0, 3, num_edges, device=device).sin() ** 2
    options = {
        "num_nodes": num_nodes,
        "normalization": draw(st.sampled_from(["sym", "rw"])),
        "self_loops": draw(st.booleans()),
    }
    return edges, weight, options


def in_format(form, edges, weight, options):
    if form in ("int32", "int64"):
        return gf.Graph(edges.to(getattr(torch, form)), weight, **options)
    values = torch.ones(edges.shape[1], device=edges.device) if weight is None else weight
    shape = (options["num_nodes"],) * 2
    matrix = torch.sparse_coo_tensor(edges.flip(0), values, shape, check_invariants=True)
    return gf.Graph(matrix if form == "coo" else matrix.to_sparse(layout=form), **options)


@contextlib.contextmanager
def any_tuned_path(backend, draw):
    """The Triton back end's own tests force each of its configurations."""
    if backend != "cpp":
        yield
        return
    from graphfuse._core import cpp
    from graphfuse._ops.propagate import cpp_plan as plan

    chosen = plan.Plan(
        block_rows=draw(st.sampled_from([0, 0, 1, 7, 64])),
        cluster_rows=draw(st.sampled_from([0, 2, 16])),
        panel_bytes=draw(st.sampled_from([16, 64, 128, 512])),
        streams=draw(st.booleans()),
    )
    with (
        mock.patch.object(plan, "choose", lambda n, e, b, k, c: chosen._replace(renumber=k > 1)),
        mock.patch("graphfuse._graph.cpp.PASSES_BEFORE_CLUSTERING", 0),
        mock.patch.object(cpp, "isa", draw(st.integers(0, len(cpp.SUPPORTED_ISAS) - 1))),
    ):
        yield


def is_well_conditioned(call, x):
    """Whether the float64 results survive a change in x of one rounding error.

    They do not where two NStds nearly tie for the maximum, or a row is nearly constant, and then no
    finite precision could meet the tolerance.
    """
    grad = torch.randn(x.shape, dtype=torch.float64, device=x.device)

    def results(x):
        y = call(gf.reference, x.requires_grad_())
        return y, *torch.autograd.grad(y, x, grad)

    exact, rounding = results(x.double().clone()), torch.finfo(x.dtype).eps / 2
    limits = torch.finfo(x.dtype).tiny * 100, torch.finfo(x.dtype).max / 4
    return all(limits[0] < y.abs().max() < limits[1] for y in exact) and all(
        (a - b).norm() <= TOLERANCE[x.dtype] / 2 * b.norm()
        for _ in range(3)
        for a, b in zip(
            results(x.double() * (1 + rounding * torch.randn_like(grad))), exact, strict=True
        )
    )


def test_fused_equals_reference(backend, device):
    @holds_for(backend, data=st.data(), graph=graphs(device), width=widths, norm=norms, seed=seeds)
    def _(data, graph, width, norm, seed):
        def pick(*values):
            return data.draw(st.sampled_from(values))

        torch.manual_seed(seed)
        fused = in_format(pick("int32", "int64", "coo", torch.sparse_csr, torch.sparse_csc), *graph)
        x = features(
            *pick((), (), (2,)), fused.num_nodes, width, dtype=pick(*DTYPES), device=device
        )
        x = x.mT.contiguous().mT if pick(False, True) else x
        batch = pick(None, torch.randint(3, (fused.num_nodes,), device=device))
        mix = {"alpha": pick(0.5, 9.0, 50.0), "repulsion": pick(None, 0.6)}
        steps = {"K": pick(0, 1, 2, 3, 6), "batch": batch, **mix}
        coefficients = [pick(0, 1, -0.5) for _ in range(steps["K"])] + [0.7]
        calls = {
            "resnorm": lambda api, x: api.resnorm(x, batch, node_dim=-2, **norm),
            "propagate": lambda api, x: api.propagate(x, fused, coefficients),
            "step": lambda api, x: api.gcn_plus_step(x, x.flip(-1), fused, **mix),
            "gcn_plus": lambda api, x: api.gcn_plus(x, fused, **steps),
            "last": lambda api, x: api.gcn_plus_resnorm(x, fused, **steps, **norm),
            "every": lambda api, x: api.gcn_plus_resnorm(
                x, fused, every_step=True, **steps, **norm
            ),
        }
        call = calls[pick(*calls)]
        assume(is_well_conditioned(call, x))
        with any_tuned_path(backend, data.draw):
            check_against_reference(call, x)


@pytest.mark.parametrize("backend", ["cpp", "torch"], indirect=True)
def test_relabelling_the_nodes_permutes_the_result(backend, device):
    @holds_for(backend, data=st.data(), graph=graphs(device), width=widths, seed=seeds)
    def _(data, graph, width, seed):
        torch.manual_seed(seed)
        edges, weight, options = graph
        new_id = torch.randperm(options["num_nodes"])
        x = features(len(new_id), width, dtype=torch.float64)
        with any_tuned_path(backend, data.draw):
            plain = gf.gcn_plus_resnorm(x, gf.Graph(edges, weight, **options), K=3, repulsion=0.3)
            relabelled = gf.Graph(new_id[edges], weight, **options)
            moved = gf.gcn_plus_resnorm(x[new_id.argsort()], relabelled, K=3, repulsion=0.3)
        assert_close(moved[new_id], plain)


def test_backward_is_the_transpose(backend, device):
    @holds_for(backend, data=st.data(), graph=graphs(device), width=widths, K=st.integers(1, 3))
    def _(data, graph, width, K):
        fused = gf.Graph(graph[0], graph[1], **graph[2])
        x, y = torch.randn(2, fused.num_nodes, width, dtype=torch.float64, device=device)
        with any_tuned_path(backend, data.draw):
            forward = gf.gcn_plus(x.requires_grad_(), fused, K=K, repulsion=0.5)
            (transposed,) = torch.autograd.grad(forward, x, y)
        gap = (forward * y).sum() - (x * transposed).sum()
        assert gap.abs() <= TOLERANCE[torch.float64] * forward.norm() * y.norm()


def test_resnorm_leaves_the_promised_nstd(backend, device):
    @holds_for(backend, rows=st.integers(1, 70), width=widths, norm=norms, seed=seeds)
    def _(rows, width, norm, seed):
        torch.manual_seed(seed)
        x = features(rows, width, dtype=torch.float64, device=device)
        before, after = (y.std(1, correction=0) for y in (x, gf.resnorm(x, eps=0, **norm)))
        e, gamma = norm["e"], norm["gamma"]
        assert_close(after, before ** (1 - e - gamma) * before.mean() ** gamma)
