"""Real graphs on the code that Triton compiles for sm_90, with a card's default tuning.

Skipped unless GRAPHFUSE_TEST_DATA names a folder with Cora, ogbn-arxiv and tolokers. Nothing is
downloaded. `pytest -s` shows the figures.
"""

import os
from pathlib import Path

import emulator
import numpy as np
import pytest
import torch

import graphfuse as gf
from support import assert_close

if not os.getenv("GRAPHFUSE_TEST_DATA"):
    pytest.skip("GRAPHFUSE_TEST_DATA names no folder of real graphs", allow_module_level=True)

import scipy.sparse
from torch_geometric.utils import to_undirected

from graphfuse._tools.cli.measure import forward_backward, relative_error
from graphfuse._tools.train import loop, readers, settings

DATA = Path(os.environ["GRAPHFUSE_TEST_DATA"]).expanduser()
ALPHA = 9.0


def root_of(marker, *roots):
    """The first root that has `marker`. Given any other, the readers would start a download."""
    for root in roots:
        if (root / marker).is_file():
            return root
    pytest.skip(f"found no {marker} under {DATA}")


def launches(gpu):
    return {function.__name__: count for function, count in gpu.executed.items()}


def test_gcn_plus_with_resnorm_trains_on_cora():
    root = root_of("Cora/raw/ind.cora.graph", DATA / "planetoid", DATA)
    dataset = readers.load_dataset("Cora", root)
    chosen = settings.with_defaults(dataset="Cora", model="gcn-plus", norm="resnorm")
    with emulator.gpu("sm_90") as gpu:
        run, _ = loop.Trainer(dataset, chosen, torch.device("cpu")).fit(seed=0)
    counts = launches(gpu)
    print(f"\n{run}\n{counts}")

    # Each epoch goes forward twice and backward once, so no pass took another back end.
    forward, backward = 2 * run.epochs + 1, run.epochs
    assert counts["step_kernel"] >= chosen.K * (forward + backward)
    assert counts["row_stats_kernel"] == counts["affine_kernel"] == forward + backward
    assert counts["forward_affine_kernel"] == forward
    assert counts["backward_affine_kernel"] == backward
    assert run.test >= 82


@pytest.fixture(scope="module")
def arxiv():
    """Its edges in both directions, from SciPy's format or from OGB's own files."""
    if (path := DATA / "ogbn-arxiv" / "adj.npz").is_file():
        stored = scipy.sparse.load_npz(path).tocoo()
        edges = to_undirected(torch.stack([*map(torch.from_numpy, stored.nonzero())]).long())
    else:
        root = root_of("ogbn_arxiv/raw/edge.csv.gz", DATA)
        edges = readers.load_dataset("ogbn-arxiv", root).edge_index
    assert edges.shape == (2, 2_315_598)
    return edges


def float64_answer(edges, x, grad, K):
    """By SciPy's sparse product, since the reference would hold K tensors of [E, D]."""
    source, target = edges.numpy()
    matrix = scipy.sparse.csr_array((torch.ones(len(source)).double(), (target, source)))
    matrix += scipy.sparse.identity(len(x))
    scale = matrix.sum(1) ** -0.5
    matrix = scipy.sparse.csr_array(matrix * scale[:, None] * scale)

    def gcn_plus(matrix, h):
        z = h
        for _ in range(K):
            z = (ALPHA * torch.from_numpy(matrix @ z.numpy()) + h) / (1 + ALPHA)
        return z

    y, grad_z = forward_backward(gf.reference.resnorm, gcn_plus(matrix, x.double()), grad.double())
    return y, gcn_plus(matrix.T, grad_z)


# The kernels gather in column slabs at both widths.
@pytest.mark.parametrize(("width", "K"), [(64, 4), (256, 2)])
def test_forward_and_backward_match_float64_on_ogbn_arxiv(arxiv, width, K):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 169_343, width)
    with emulator.gpu("sm_90") as gpu:
        graph = gf.Graph(arxiv, num_nodes=len(x))
        ours = forward_backward(lambda h: gf.gcn_plus_resnorm(h, graph, K=K, alpha=ALPHA), x, grad)
    exact = float64_answer(arxiv, x, grad, K)
    print(f"\n{launches(gpu)}")

    assert launches(gpu)["step_kernel"] == 2 * K
    for what, actual, expected in zip(("output", "gradient"), ours, exact, strict=True):
        worst = (actual - expected).abs().max() / expected.abs().max()
        print(f"{what}: RMS error {relative_error(actual, expected):.2g}, worst {worst:.2g}")
        assert_close(actual, expected, what=what)


def test_gat_matches_float64_on_tolokers():
    with np.load(root_of("tolokers/tolokers.npz", DATA) / "tolokers" / "tolokers.npz") as file:
        edges = to_undirected(torch.from_numpy(file["edges"].T))
    assert edges.shape == (2, 1_038_000)
    torch.manual_seed(0)
    (value, grad), scores = torch.randn(2, 11_758, 4, 16), torch.randn(2, 11_758, 4)

    def results(api, dtype):
        inputs = [x.to(dtype).requires_grad_() for x in (value, *scores)]
        out = api.gat(*inputs, edges)
        return out.detach(), *torch.autograd.grad(out, inputs, grad.to(dtype))

    exact = results(gf.reference, torch.float64)
    with emulator.gpu("sm_90") as gpu:
        ours = results(gf, torch.float32)
    print(f"\n{launches(gpu)}")

    assert launches(gpu)["attention_kernel"] == 2  # the pieces of the hubs, and the rows
    names = "output", "d value", "d source_score", "d target_score"
    for what, actual, expected in zip(names, ours, exact, strict=True):
        print(f"{what}: RMS error {relative_error(actual, expected):.2g}")
        # A target whose edges all share a slope has no gradient in its score, only rounding.
        assert_close(
            *(x.view(1, -1) if "target" in what else x for x in (actual, expected)), what=what
        )
