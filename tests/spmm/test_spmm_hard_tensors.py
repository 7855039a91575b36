"""Awkward features, sizes and ways to train."""

import os

import pytest
import torch
from spmm_cases import E, S, T, block, coarse, run, with_hubs
from torch.profiler import ProfilerActivity, profile

import graphfuse as gf
from support import assert_close, check_against_reference, features

each_kind = pytest.mark.parametrize("reduce", ["mean", "max"])
VIEWS = [
    lambda x: x.permute(2, 1, 0).contiguous().permute(2, 1, 0),
    lambda x: x.mT.contiguous().mT,
    lambda x: x.repeat_interleave(2, -1)[..., ::2],
    lambda x: x[..., :1].expand_as(x),
    lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
]


@each_kind
def test_any_strides_give_the_same_bits_and_no_input_is_written(backend, device, reduce):
    graph = gf.Graph(block(device=device), num_nodes=(S, T))
    weight = torch.randn(2, E, device=device).T
    for view in VIEWS[-1:] if backend == "triton" else VIEWS:
        x, grad = view(features(S, 2, 4, device=device)), view(features(T, 2, 4, device=device))
        copies = [one.clone(memory_format=torch.contiguous_format) for one in (x, grad, weight)]
        strided = run(gf, graph, x, reduce, grad, weight)
        assert all(map(torch.equal, (x, grad, weight), copies))
        assert all(map(torch.equal, strided, run(gf, graph, copies[0], reduce, *copies[1:])))


@each_kind
@pytest.mark.parametrize("shape", [(S, 5), (S, 2, 3)], ids=str)
def test_output_changed_in_place(device, reduce, shape):
    edges = block(device=device)
    check_against_reference(
        lambda api, x: api.spmm(edges, x, reduce, num_targets=T).sub_(0.1).relu_(),
        coarse(*shape, device=device),
    )


def test_a_fixed_sum_saves_no_input():
    x = features(S, 4).requires_grad_()
    h = x * 1
    h += gf.spmm(torch.arange(S).expand(2, S), h)
    assert torch.equal(torch.autograd.grad(h.sum(), x)[0], torch.full_like(x, 2))


@each_kind
@pytest.mark.parametrize("backend", ["cpp", "torch"], indirect=True)
def test_widths(backend, reduce):
    edges = block()
    for width in (1, 3, 7, 40, 47, 112, 1433, 8415):
        check_against_reference(
            lambda api, x: api.spmm(edges, x, reduce, num_targets=T), coarse(S, width)
        )


@pytest.mark.parametrize("backend", ["cpp", "torch"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_a_hub_neither_overflows_nor_drifts(backend, dtype):
    degree = 100_000
    edges = torch.stack([torch.arange(degree), torch.zeros(degree, dtype=torch.int64)])
    x = torch.full((degree, 2), 1.1, dtype=dtype)
    for reduce in ("mean", "max"):
        with torch.autocast("cpu", torch.bfloat16):
            out, d_x = run(gf, edges, x, reduce, torch.full((1, 2), 50_000), num_targets=1)
        assert out.dtype == d_x.dtype == dtype
        assert_close(out, x[:1])
        assert_close(d_x, torch.full_like(x, 0.5))


@pytest.mark.parametrize("block_rows", [0, 64])
def test_the_same_bits_on_any_thread_count(force_plan, block_rows):
    force_plan(block_rows=block_rows)
    edges = with_hubs(block(900, 700, 20_000), 900, 700, 3000)
    x, grad, weight = features(900, 40), features(700, 40), torch.randn(edges.shape[1])
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            graph = gf.Graph(edges, num_nodes=(900, 700))
            results.append([y for r in ("mean", "max") for y in run(gf, graph, x, r, grad, weight)])
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


@each_kind
@pytest.mark.parametrize("backend", ["cpp", "torch"], indirect=True)
def test_nothing_holds_a_row_for_each_edge(backend, reduce, monkeypatch):
    monkeypatch.setattr("graphfuse._ops.spmm.plain._SLAB_ELEMENTS", 1 << 14)
    edges, x, weight = block(num_edges=4000), features(S, 64), torch.randn(4000)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        run(gf, edges, x, reduce, x, weight)
    largest = max(event.self_cpu_memory_usage for event in profiled.events())
    assert 0 < largest < 4000 * 64 * 4 // 8


@each_kind
def test_second_derivatives_with_heads(reduce):
    edges, x = block(), features(S, 2, 3, dtype=torch.float64).requires_grad_()
    weight = torch.randn(E, 2, dtype=torch.float64)
    for learns in (False, True):
        assert torch.autograd.gradgradcheck(
            lambda x, w: gf.spmm(edges, x, reduce, edge_weight=w, num_targets=T),
            (x, weight.requires_grad_(learns)),
            fast_mode=True,
        )


class Layer(torch.nn.Module):
    def forward(self, x, roots, edges, weight):
        options = {"edge_weight": weight, "num_targets": roots.shape[0]}
        return gf.spmm(edges, x, "max", **options) + gf.spmm(edges, x, "mean", **options) * roots


@pytest.mark.parametrize("way", ["compile", "export"])
def test_a_program_takes_blocks_of_other_sizes_and_can_be_trained(way):
    def inputs(sources, targets, edges):
        x, roots = features(sources, 2, 3).requires_grad_(), features(targets, 2, 3)
        return x, roots, block(sources, targets, edges), torch.randn(edges, 2, requires_grad=True)

    sources, targets, edges = torch.export.dims("sources", "targets", "edges", min=2)
    with torch.no_grad():
        if way == "compile":
            program = torch.compile(Layer(), fullgraph=True, dynamic=True, backend="aot_eager")
        else:
            sizes = ({0: sources}, {0: targets}, {1: edges}, {0: edges})
            program = torch.export.export(Layer(), inputs(S, T, E), dynamic_shapes=sizes).module()
    for size in [(S, T, E), (9, 30, 50)]:
        given = inputs(*size)
        outs = program(*given), Layer()(*given)
        found, wanted = ([out, *torch.autograd.grad(out.sum(), given[::3])] for out in outs)
        for actual, expected in zip(found, wanted, strict=True):
            assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_jit_trace_takes_other_square_graphs_and_checks_them():
    def call(x, edges, weight):
        return gf.spmm(edges, x, "max", edge_weight=weight)

    traced = torch.jit.trace(call, (features(S, 4), block(), torch.randn(E)))
    x, edges, weight = features(S + 4, 4), block(num_edges=30), torch.randn(30)
    assert torch.equal(traced(x, edges, weight), call(x, edges, weight))
    for inputs, message in [((edges, weight[1:]), "each edge"), ((edges + S, weight), "below it")]:
        with pytest.raises(RuntimeError, match=message):  # TorchScript wraps the error
            traced(x, *inputs)


@pytest.mark.skipif(not os.getenv("GRAPHFUSE_TEST_HUGE"), reason="9 GB: set GRAPHFUSE_TEST_HUGE=1")
def test_more_than_2_to_the_31_elements(cpp):
    pattern, rows = coarse(S, 2048, dtype=torch.bfloat16), 2**20 + S
    x = pattern.new_empty(rows, 2048)  # only its last rows are read
    x[-S:] = pattern
    edges, grad = block(), coarse(T, 2048, dtype=torch.bfloat16)
    moved = torch.stack([edges[0] + rows - S, edges[1]])
    out, d_x = run(gf, moved, x, "mean", grad, num_targets=T)
    expected = run(gf.reference, edges, pattern.double(), "mean", grad, num_targets=T)
    assert_close(out, expected[0])
    assert_close(d_x[-S:], expected[1])
