"""torch.jit.trace works, and torch.jit.script is refused."""

import pytest
import torch
from op_cases import D, E, Model, N, sample

import graphfuse as gf
from support import assert_close, features, random_edges


@pytest.mark.parametrize("build", [gf.FusedResNorm, lambda: gf.FusedGCNPlus(2)])
def test_torchscript_is_refused(build):
    with pytest.raises(RuntimeError, match=r"does not support TorchScript; use torch\.compile"):
        torch.jit.script(torch.nn.Sequential(build()))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_traced_program_refuses_inputs_that_do_not_fit():
    x, edges, weight, batch = features(N, D), random_edges(N, E), torch.rand(E), torch.arange(N) % 2
    layer = torch.jit.trace(gf.FusedGCNPlus(2), (x, edges, weight))
    norm = torch.jit.trace(gf.FusedResNorm(), (x, batch))
    step = torch.jit.trace(lambda z, h: gf.gcn_plus_step(z, h, edges), (x, x.clone()))
    for call, message in [
        (lambda: layer(x, edges, weight[1:]), "one value for each edge"),
        (lambda: layer(x, edges.float(), weight), "int32 or int64"),
        (lambda: layer(x, edges.T, weight), r"\[2, E\]"),
        (lambda: layer(x.expand(N, N, D), edges, weight), r"\[N, D\]"),
        (lambda: norm(x, batch[1:]), "one id for each"),
        (lambda: norm(x.long(), batch), "got torch.int64"),
        (lambda: step(x, x.bfloat16()), "one dtype"),
        (lambda: step(x, x[1:]), "one shape"),
    ]:
        with pytest.raises(RuntimeError, match=message):  # TorchScript wraps the error
            call()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_jit_trace_does_not_freeze_the_graph():
    model, x, edges = Model(), sample(), random_edges(N, E)
    traced = torch.jit.trace(model, (x, edges))
    assert_close(traced(x, edges.flip(0)), model(x, edges.flip(0)))


def test_a_trace_refuses_to_freeze_the_number_of_targets():
    def block(edges, x, targets):
        return gf.spmm(edges, x, "mean", num_targets=targets.shape[0])

    with pytest.raises(RuntimeError, match="would freeze num_targets"):
        torch.jit.trace(block, (torch.tensor([[0, 2], [0, 1]]), torch.ones(6, 2), torch.ones(4)))
