"""Awkward tensors and graphs, on every back end."""

import pytest
import torch
from attention_cases import E, S, T, block, caller, check, each_kind, run, tensors

import graphfuse as gf
from support import assert_close, check_against_reference

each_api = pytest.mark.parametrize("api", [gf, gf.reference], ids=["fused", "reference"])


@each_kind
@pytest.mark.parametrize(("heads", "width"), [(1, 1), (7, 3), (1, 150)])
def test_any_heads_at_any_width(device, kind, heads, width):
    edges = block(device=device)
    check(kind, edges, tensors(kind, edges, heads, width, dtype=torch.float64))


@each_kind
def test_scores_of_5000(device, kind):
    """Half of the targets have all their scores near 5,000, and half near -5,000.

    The inputs are multiples of 1/4 and the factors powers of 2, so float32 holds every score.
    """
    edges = block(device=device)
    first, second, third = ((4 * x).round() / 4 for x in tensors(kind, edges, 2, 4))
    sign = 1 - 2 * (torch.arange(T, device=device)[:, None] % 2)
    options = {"scale": 0.5} if kind == "dot_attention" else {"negative_slope": 0.5}
    if kind == "gat":
        third += 2500 * (3 * sign - 1)
    elif kind == "gatv2":
        second[..., 0], third[:, 0] = 2500 * (3 * sign - 1), 1
    else:
        first[..., 0], second[..., 0] = 100 * sign, 100
    inputs = [first, second, third]
    found = run(gf, kind, edges, inputs, **options)
    exact = run(gf.reference, kind, edges, [x.double() for x in inputs], **options)
    # The other gradients hold 5,000 times a sum that cancels.
    for position in (0, 3 if kind == "dot_attention" else 1):
        assert_close(found[position], exact[position])
    assert all(x.isfinite().all() for x in found)


def test_a_score_of_minus_infinity_masks_its_edge(device):
    edges = block(device=device)
    value, source, target = tensors("gat", edges)
    is_kept = (edges[1] != 0) & (torch.arange(E, device=device) % 3 > 0)
    term = torch.zeros(E, 3, device=device).masked_fill(~is_kept[:, None], -torch.inf)
    found = run(gf, "gat", edges, [value, source, target, term])
    exact = run(
        gf.reference, "gat", edges[:, is_kept], [x.double() for x in (value, source, target)]
    )
    for one, other in zip(found[:3], exact[:3], strict=True):
        assert_close(one, other)
    assert not found[4][~is_kept].any()


@each_kind
def test_a_hub_of_100_000_in_float16(device, backend, kind):
    if backend == "triton" and device.type == "cpu":
        pytest.skip("too slow in the interpreter")
    spokes = torch.arange(100_000, device=device) % 5000
    edges = torch.stack([spokes, torch.zeros_like(spokes)])
    inputs = tensors(kind, edges, 2, 4, size=(5000, 1), dtype=torch.float16)
    inputs[2 if kind == "dot_attention" else 0] += 4  # a sum in float16 would overflow
    check(kind, edges, inputs, grad=torch.randn(1, 2, 4).to(inputs[0]) * 1000)


@each_kind
@pytest.mark.parametrize("size", [(0, 0), (0, 3), (3, 0), (3, 2)], ids=str)
def test_no_edges(device, kind, size):
    edges = torch.zeros(2, 0, dtype=torch.int64, device=device)
    out, *gradients = run(gf, kind, edges, tensors(kind, edges, term=2, size=size))
    assert out.shape == (size[1], 3, 5)
    assert not any(x.any() for x in (out, *gradients))


@each_kind
@pytest.mark.parametrize("option", ["dropout", "edge_dropout"])
def test_everything_dropped(device, kind, option):
    edges = block(device=device)
    found = run(gf, kind, edges, tensors(kind, edges, 1), **{option: 1.0}, return_weights=True)
    assert not any(x.any() for x in found)


@each_kind
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_inf_are_never_hidden(device, kind, value):
    """Whether Inf - Inf arises depends on the order of the sums, so the two count as one."""
    edges = block(device=device)
    for position in range(4):
        *inputs, grad = spoilt = [*tensors(kind, edges, 1), torch.randn(T, 1, 5, device=device)]
        spoilt[position].view(-1)[0] = value
        found = run(gf, kind, edges, inputs, grad)
        exact = run(gf.reference, kind, edges, [x.double() for x in inputs], grad)
        assert not all(x.isfinite().all() for x in found)
        assert_close(*(x.where(x.isfinite(), torch.nan) for x in (found[0], exact[0])))


@each_kind
def test_any_strides_give_the_same_bits_and_nothing_is_written(device, kind):
    edges = block(device=device)
    inputs, grad = tensors(kind, edges, 2, term=2), torch.randn(T, 1, 1).expand(T, 2, 5)
    before = [x.clone() for x in inputs]
    strided = [x.repeat_interleave(2, -1)[..., ::2] for x in inputs]
    found = run(gf, kind, edges.T.contiguous().T, strided, grad)
    assert all(map(torch.equal, found, run(gf, kind, edges, inputs, grad.contiguous())))
    assert all(map(torch.equal, inputs, before))


@each_kind
def test_output_changed_in_place(device, kind):
    edges = block(device=device)
    call = caller(kind, edges)
    check_against_reference(lambda *args: call(*args).relu_(), *tensors(kind, edges, 1))


def test_inputs_of_mixed_dtypes_under_autocast(device):
    """As a linear layer and a float32 parameter give them."""
    edges = block(device=device)
    source, target, att = tensors("gatv2", edges, 1)
    with torch.autocast(device.type, torch.bfloat16):
        check("gatv2", edges, [source.bfloat16(), target.bfloat16(), att])


@each_kind
def test_nothing_is_kept_for_each_edge(device, kind):
    edges, sizes = block(num_edges=501, device=device), []
    inputs = [x.requires_grad_() for x in tensors(kind, edges, 2, term=1)]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.shape), lambda _: None):
        caller(kind, edges, dropout=0.5, edge_dropout=0.5)(gf, *inputs)
    assert [size for size in sizes if 501 in size] == [(501, 1), (2, 501)]


@each_kind
def test_second_derivatives(kind):
    edges = block(6, 5, 12)
    inputs = [x.requires_grad_() for x in tensors(kind, edges, 2, 2, 2, (6, 5), torch.float64)]
    call = caller(kind, edges, dropout=0.3, edge_dropout=0.2, return_weights=True)
    assert torch.autograd.gradgradcheck(lambda *xs: call(gf, *xs), inputs, fast_mode=True)


@each_api
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"value": torch.ones(S, 5)}, ValueError, r"single head as \[S, 1, C\]"),
        ({"value": torch.ones(S, 3, 0)}, ValueError, "C >= 1"),
        ({"value": torch.ones(S, 3, 5).long()}, TypeError, "got torch.int64"),
        ({"source_score": torch.ones(S, 3, 2)}, ValueError, r"source_score must .* \[23, 3\]"),
        ({"target_score": torch.ones(T, 2)}, ValueError, r"target_score must .* \[T, 3\]"),
        ({"target_score": torch.ones(T, 3, device="meta")}, ValueError, "device"),
        ({"target_score": torch.ones(4, 3)}, ValueError, "target id 12, .* and 4 targets"),
        ({"graph": gf.Graph(block(), num_nodes=S)}, ValueError, r"len\(target_score\)"),
        ({"graph": block().float()}, TypeError, "int32 or int64"),
        ({"edge_attr": torch.ones(E, 2)}, ValueError, r"without edge_proj must .* \[90, 3\]"),
        ({"edge_proj": torch.ones(2, 3)}, ValueError, "without edge_attr"),
        ({"edge_attr": torch.ones(9, 2), "edge_proj": torch.ones(2, 3)}, ValueError, r"\[90, F\]"),
        ({"edge_attr": torch.ones(E, 2), "edge_proj": torch.ones(3, 2)}, ValueError, r"\[2, 3\]"),
        ({"dropout": 1.5}, ValueError, "dropout"),
        ({"edge_dropout": torch.nan}, ValueError, "edge_dropout"),
        ({"negative_slope": torch.inf}, ValueError, "negative_slope must be finite"),
    ],
)
def test_refusals(api, change, error, message):
    names = ("value", "source_score", "target_score", "graph")
    given = dict(zip(names, [*tensors("gat", block()), block()], strict=True))
    with pytest.raises(error, match=message):
        api.gat(**given | change)


@each_api
def test_a_stored_zero_in_a_scipy_matrix_is_no_edge(api):
    edges, sparse = block().unique(dim=1), pytest.importorskip("scipy.sparse")
    is_edge = torch.arange(edges.shape[1]) % 3 > 0
    matrix = sparse.coo_matrix((is_edge.float().numpy(), edges.flip(0).numpy()), shape=(T, S))
    inputs = tensors("gat", edges)
    for given in (matrix, gf.Graph(matrix)):
        assert_close(api.gat(*inputs, given), api.gat(*inputs, edges[:, is_edge]))


@each_api
def test_scores_in_dgls_shapes(api):
    edges = block()
    value, *scores, term = tensors("gat", edges, term="raw")
    in_dgl = api.gat(value, *(x[..., None] for x in scores), edges, edge_attr=term[..., None])
    assert torch.equal(in_dgl, api.gat(value, *scores, edges, edge_attr=term))
    assert torch.equal(
        api.edge_softmax(term[..., None], edges)[..., 0], api.edge_softmax(term, edges)
    )


@each_kind
def test_a_nan_in_a_row_that_no_edge_reads_reaches_no_other_gradient(device, kind):
    edges = block().to(device)
    edges = edges[:, edges[0] != 2]
    clean = [x.to(device) for x in tensors(kind, edges)]
    dirty = [x.clone() for x in clean]
    dirty[2 if kind == "dot_attention" else 0][2] = torch.nan
    results = []
    for inputs in (clean, dirty):
        out = getattr(gf, kind)(*(x.requires_grad_() for x in inputs), edges)
        results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(("heads", "width"), [(3, 4), (5, 8), (12, 4)])
def test_an_edge_feature_of_minus_infinity_masks_its_edge(device, heads, width):
    edges, gradients = block().to(device), []
    shapes = (S, heads, width), (S, heads), (T, heads), (E, 2), (2, heads)
    *nodes, attr, proj = (torch.rand(shape, device=device).double() + 0.1 for shape in shapes)
    attr[0, 0] = -torch.inf
    for api in (gf, gf.reference):
        out = api.gat(*nodes, edges, edge_attr=attr.requires_grad_(), edge_proj=proj)
        gradients += torch.autograd.grad(out.square().sum(), attr)
    assert gradients[0].isfinite().all()
    torch.testing.assert_close(*gradients)
