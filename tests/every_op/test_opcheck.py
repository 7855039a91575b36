"""Each registered op keeps to its schema, its fake and its gradient."""

import torch
from op_cases import CALLS, D, E, N, each_call, sample, weights
from torch.utils._python_dispatch import TorchDispatchMode

import graphfuse as gf
from support import random_edges


class OpCalls(TorchDispatchMode):
    """Records the calls of graphfuse's ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "graphfuse":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def check_ops(call, device, **options):
    x, edges = sample(device=device), random_edges(N, E, device=device)
    graph = gf.Graph(edges, num_nodes=N).with_weights(weights(device))
    with OpCalls() as recorded:
        out = call(gf, x, graph)
        out.backward(torch.randn_like(out))
    assert len(recorded.calls) >= 2
    for op, args in recorded.calls:
        learns = not op.name().endswith("backward")
        args = [
            arg.detach().clone().requires_grad_(learns and arg.shape in (x.shape, (E,), (3, D)))
            if isinstance(arg, torch.Tensor)
            else arg
            for arg in args
        ]
        torch.library.opcheck(op, args, **options)


@each_call
def test_opcheck(call):
    check_ops(call, "cpu")


def test_each_back_end_matches_the_schemas_and_the_fakes(device):
    for name in ("node_stats", "step", "last step", "every step", "filter", "spmm max"):
        check_ops(CALLS[name], device, test_utils=("test_schema", "test_faketensor"))
