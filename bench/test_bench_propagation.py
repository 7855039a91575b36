"""GCN+, alone and with ResNorm."""

import functools
from typing import NamedTuple

import pytest
import torch

import contenders
from contenders import LOOPS, PYG
from graphfuse._cli.measure import forward_backward

FASTEST = LOOPS[:1]  # of the loops, on every graph where all three are timed
EVERYONE = (*LOOPS, *PYG, "torch-scatter", "compiled reference")


class Case(NamedTuple):
    graph: str
    width: int
    K: int
    peers: tuple[str, ...] = LOOPS
    mode: str = "plain"
    dtype: torch.dtype = torch.float32  # graphfuse's; the peers always run in float32
    backward: bool = True


CASES = [
    Case("cora", 7, 16, EVERYONE),
    Case("cora", 64, 16, EVERYONE),
    Case("ddi", 64, 10),
    Case("cnr", 64, 10),
    Case("arxiv", 40, 10, EVERYONE),
    Case("arxiv", 256, 10, (*LOOPS, "PyG CSR")),
    Case("arxiv", 256, 10, FASTEST, backward=False),
    Case("arxiv", 256, 10, FASTEST, "beta"),
    Case("arxiv", 256, 10, FASTEST, "last step"),
    Case("arxiv", 256, 10, FASTEST, "every step"),
    Case("arxiv", 256, 10, FASTEST, "every step", backward=False),
    Case("arxiv", 64, 10, FASTEST, dtype=torch.bfloat16),
    Case("arxiv+weighted", 64, 10, FASTEST),
    Case("arxiv+shuffled", 64, 10, FASTEST),
    Case("base", 64, 4, FASTEST),
    Case("large", 64, 4, FASTEST),
    Case("proteins", 256, 4, (*LOOPS, *PYG)),
    Case("proteins+weighted", 64, 2, FASTEST),
    Case("proteins+shuffled", 64, 2, FASTEST),
]
_TITLES = {
    "plain": "GCN+",
    "beta": "GCN+ with beta > 0",
    "last step": "GCN+ then ResNorm",
    "every step": "ResNorm after every step",
}


@functools.lru_cache(maxsize=1)
def prepared(case, graphs):
    """The graph, the inputs, and the result that every contender must reproduce."""
    torch.manual_seed(0)
    graph = graphs[case.graph]
    inputs = [graph.randn(case.width).to(case.dtype).float() for _ in range(2)]
    oracle = contenders.build(LOOPS[0], graph, case.width, case.K, case.mode)
    return graph, inputs, forward_backward(oracle, *inputs)


def _id(case, name):
    extras = [str(case.dtype)[6:]] * (case.dtype != torch.float32) + ["fwd"] * (not case.backward)
    parts = [case.graph, f"D{case.width}", case.mode, *extras, name]
    return "-".join(parts).replace(" ", "_")


@pytest.mark.parametrize(
    ("case", "name"),
    [pytest.param(c, name, id=_id(c, name)) for c in CASES for name in ("graphfuse", *c.peers)],
)
def test_gcn_plus(harness, graphs, case, name):
    if graphs.quick and name == "compiled reference":
        pytest.skip("compiling K unrolled steps is not quick")
    graph, inputs, expected = prepared(case, graphs)
    title = f"{_TITLES[case.mode]}, {graph.label}, D = {case.width}, K = {case.K}"
    if case.dtype != torch.float32:
        title += f", {str(case.dtype).removeprefix('torch.')}"
    if name == "graphfuse":
        inputs = [x.to(case.dtype) for x in inputs]
    call = contenders.build(name, graph, case.width, case.K, case.mode)
    gathered = graph.num_edges * case.width * 4 * case.K * (1 + case.backward)
    harness.time_op(title, name, call, inputs, expected, case.backward, moved_bytes=gathered)
