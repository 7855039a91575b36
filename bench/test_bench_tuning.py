"""Other values for the fields of Triton's `Tuning`, one at a time, in turns with the default."""

from functools import partial

import pytest
import torch

import graphfuse as gf
from graphfuse._tools.cli.measure import forward_backward
from harness import agreeing_with, cases, yardstick

runtime = pytest.importorskip("graphfuse_triton.core.runtime")
TOPIC = "tuning"
WIDTH, HEADS = 256, 4


def attention(name, x, graph):
    heads = x.unflatten(1, (HEADS, -1))
    scores = heads[..., 0], heads[..., 1]
    others = {"gat": scores, "gatv2": (heads, heads[0] / 8), "dot_attention": (heads, heads)}[name]
    return getattr(gf, name)(heads, *others, graph).flatten(1)


def gcn_plus(x, graph):
    """Three steps are a first, a middle one and a last, which is all that sixteen have."""
    return gf.gcn_plus(x, graph, K=3)


def gine(x, graph):
    """The first rows stand in for the edge encoder's weights."""
    edge = x.new_ones(graph.num_edges, 4)
    return gf.aggregate(graph, lambda x_j, _, e: (x_j + e @ x[:4]).relu(), source=x, edge=edge)


CALLS = {
    "GINE": gine,
    "GCN+": gcn_plus,
    "GCN+ in bfloat16": gcn_plus,
    "GCN+, laid out at each call": lambda x, graph: gcn_plus(x, graph._edges.clone()),
    "spmm mean": lambda x, graph: gf.spmm(graph, x, "mean"),
    "spmm max": lambda x, graph: gf.spmm(graph, x, "max"),
    **{name: partial(attention, name) for name in ("gat", "gatv2", "dot_attention")},
    "ResNorm": lambda x, graph: gf.resnorm(x),
}
CACHE = {"cache_bytes": [25 << 20, 0], "evict_streams": [False], "evict_ids": [True]}
TILE = {
    "neighbours": [8, 2],
    "slab_bytes": [256, 64],
    "gather_threads": [64, 256],
    "registers": [None],
}
ORDER = {"window": [512, 1 << 20], "small_edges": [1 << 30]}
HEAD_TILE = {
    "head_threads": [64],
    "head_programs": [1 << 12, 1 << 16],
    "neighbours": [8, 2],
    "ways": [2],
    "cache_bytes": [0],
    "piece": [256],
}
VALUES = {
    ("proteins", "GCN+"): CACHE | TILE | {"window": [512, 1 << 20], "piece": [256, 2048]},
    ("proteins", "GCN+ in bfloat16"): CACHE | TILE,
    ("arxiv", "GCN+"): CACHE | TILE | ORDER | {"piece": [32, 256]},
    ("cnr", "GCN+"): CACHE | ORDER,  # only here does a slab fit an H100's L2 but not half of it
    ("cora", "GCN+"): {"small_edges": [0], "uncut": [64], "neighbours": [8], "ways": [4]},
    ("minibatch", "GCN+, laid out at each call"): {"small_edges": [0], "piece": [512], "ways": [4]},
    ("arxiv", "spmm mean"): TILE | {"cache_bytes": [0], "piece": [256]},
    ("arxiv", "spmm max"): TILE | {"cache_bytes": [0], "piece": [256]},
    **{("arxiv", name): HEAD_TILE for name in ("gat", "gatv2", "dot_attention")},
    ("arxiv", "GINE"): {"total_programs": [1 << 10, 1 << 14], "neighbours": [1]},
    ("arxiv", "ResNorm"): {
        "stats_elements": [8, 16, 64],
        "stream_threads": [128, 512],
        "stream_elements": [8, 32],
        "node_run": [512, 8192],
    },
}
# Each case's first row changes nothing, so it shows the noise.
ROWS = [
    (*case, field, value)
    for case, values in VALUES.items()
    for field, value in [(None, None), *((f, value) for f in values for value in values[f])]
]


@cases("graph name field value", *ROWS)
def test_a_change(harness, graph, name, field, value):
    if not harness.on_triton:
        pytest.skip("tunes the Triton back end")
    from gpu.replay import replayed

    edges, size = (
        (graph.edge_index[:, :24] % 8, 8) if harness.toy else (graph.edge_index, graph.num_nodes)
    )
    shape = size, 8 if harness.toy else WIDTH if size > 100_000 else 64
    dtype = torch.bfloat16 if "bfloat16" in name else torch.float32
    x, grad = torch.randn(2, *shape, device=harness.device, dtype=dtype)
    x[0] *= 2  # ResNorm's gradient jumps where the largest NStd changes hands

    def under(tuning):
        """Some fields act when a Graph is built, so each tuning builds its own."""
        with runtime.use_tuning(tuning):
            call = partial(CALLS[name], graph=gf.Graph(edges, num_nodes=size))
            if name == "ResNorm":  # so short that the host could hide a change
                return replayed(partial(forward_backward, call, x, grad))
        return runtime.use_tuning(tuning)(partial(forward_backward, call, x, grad))

    default = runtime.tuning_on(harness.device)
    base, changed = under(default), under(default._replace(**{field: value} if field else {}))
    case = f"{name}, {graph.label}: {f'{field} = {value}' if field else 'no change'}"
    rivals = [yardstick("the default", base)]
    harness.compare(TOPIC, case, changed, rivals, check=agreeing_with(base()))
