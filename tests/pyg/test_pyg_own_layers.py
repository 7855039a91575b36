"""Layers as people write them, with all that could trip a capture."""

import copy
import gc
import weakref

import pytest
import torch
import torch_geometric.nn as pyg
from captured_cases import (
    AS_IT_WAS,
    EDGES,
    FEATURES,
    FUSED,
    IN_CHUNKS,
    NODES,
    WIDTH,
    assert_same,
    captured,
    check,
    inputs,
    listening,
    results,
)
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.utils import degree, scatter, softmax

import graphfuse as gf


class Own(pyg.MessagePassing):
    """Its message is send(layer, x_j, x_i, e), and any aggregation gather(messages, index, T)."""

    def __init__(self, send, gather=None, width=WIDTH, aggr="sum", **options):
        super().__init__(aggr, **options)
        self.send, self.gather, self.log = send, gather, []
        self.lin, self.enc = nn.Linear(width, width), nn.Linear(FEATURES, width)
        self.norm, self.table = nn.BatchNorm1d(width), nn.Embedding(3, width)
        self.drop = nn.Dropout(0.5)

    def forward(self, x, edge_index, e=None, size=None):
        return self.propagate(edge_index, x=x, e=e, size=size)

    def message(self, x_j, x_i, e, edge_index_j, index, size_i):
        self.ends = edge_index_j, index, size_i
        try:
            return self.send(self, x_j, x_i, e)
        finally:
            del self.ends

    def aggregate(self, inputs, index, dim_size):
        if self.gather is None:
            return super().aggregate(inputs, index, dim_size=dim_size)
        return self.gather(inputs, index, dim_size)


def usual(layer, data):
    return layer(data.x, data.index, data.attr)


def gine(s, x_j, x_i, e):
    return (x_j + s.enc(e)).tanh()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()  # not the true derivative, so that its use shows


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 5 * grad


def scripted(x):
    return (x * x.sigmoid()).tanh_()


def scripted_edit(x):
    return x.mul_(3)


def edited_through_a_view(s, x_j, x_i, e):
    half = x_j[:, :8]
    x_j += x_i
    half.mul_(2)
    x_j[:, 9] = 0
    return x_j


def edited_after_use(s, x_j, x_i, e):
    before = x_j + x_i
    x_j.sub_(x_j.mean(0))
    return before * x_j


def edited_after_being_read(s, x_j, x_i, e):
    before, scale = x_j + 1, x_j.std().item()
    x_j /= scale
    return before * x_j


def edited_without_gradient(s, x_j, x_i, e):
    out = x_j + x_i
    out.data.clamp_(-1, 1)
    with torch.no_grad():
        out[:, 0] += 0.5
    return out * x_i


def masked(s, x_j, x_i, e):
    out, is_chosen = torch.zeros_like(x_j), e[:, 0] > 0
    out[is_chosen] = s.lin(x_j[is_chosen])
    return out + x_i


def hooked(s, x_j, x_i, e):
    out = x_j * x_i
    out.register_hook(lambda grad: 3 * grad)
    return out.sin()


def with_a_force(s, x_j, x_i, e):
    gap = x_j - x_i
    (force,) = torch.autograd.grad(s.lin(gap).cos().sum(), gap, create_graph=True)
    return force * x_j


def attending(s, x_j, x_i, e, tracks=True):
    with torch.set_grad_enabled(tracks and torch.is_grad_enabled()):
        weights = softmax((x_j * x_i).sum(1, keepdim=True), s.ends[1], num_nodes=s.ends[2])
    return weights * x_j


def by_degrees(s, x_j, x_i, e):
    sources, targets, count = s.ends
    scale = degree(sources, count, x_j.dtype).clamp_(min=1)
    out = x_j / scale[sources, None] / scale[targets].view(-1, 1)
    scale.zero_()
    return out


def with_a_scratch_value(s, x_j, x_i, e):
    scale = torch.ones(1)
    out = x_j * x_i + scale
    scale *= 0.5
    return out + scale


def by_source(s, x_j, x_i, e):
    return softmax(x_i * x_j, s.ends[0], num_nodes=s.ends[2]) * x_i


MESSAGES = {
    "gine": (gine, FUSED),
    "attention": (attending, FUSED),
    "a softmax without gradients": (lambda *given: attending(*given, tracks=False), FUSED),
    "a softmax by source": (by_source, FUSED),
    "degrees": (by_degrees, FUSED),
    "a value that changes": (with_a_scratch_value, FUSED),
    "a feature of the graph": (
        lambda s, x_j, x_i, e: torch.cat([x_j * x_i, s.lin.bias.expand(len(e), -1)], 1),
        IN_CHUNKS,
    ),
    "whole numbers": (lambda s, x_j, x_i, e: s.lin((3 * x_j + x_i).long().double()), IN_CHUNKS),
    "loops": (lambda s, x_j, x_i, e: x_j + (s.ends[0] != s.ends[1]).unsqueeze(1), FUSED),
    "its count as a number": (lambda s, x_j, x_i, e: (x_j * x_i).clamp(max=len(e)) / len(e), FUSED),
    "its count as a size": (lambda s, x_j, x_i, e: x_j.view(len(e), 2, -1).flatten(1) * x_i, FUSED),
    "a ramp": (lambda s, x_j, x_i, e: x_j + torch.arange(len(e))[:, None], FUSED),
    "new tensors": (lambda s, x_j, x_i, e: x_j * x_i + x_j.new_ones(x_j.shape), FUSED),
    "in place": (lambda s, x_j, x_i, e: functional.elu(x_j + x_i, inplace=True), None),
    "an MLP": (lambda s, x_j, x_i, e: s.lin((x_j * x_i).relu()).tanh(), IN_CHUNKS),
    "a view that is edited": (lambda *given: edited_through_a_view(*given) + 0.1, IN_CHUNKS),
    "an edit without gradient": (edited_without_gradient, None),
    "an edit after use": (edited_after_use, None),
    "an edit after a read": (edited_after_being_read, None),
    "batch norm": (lambda s, x_j, x_i, e: s.norm(x_j + x_i), AS_IT_WAS),
    "a mean over edges": (lambda s, x_j, x_i, e: x_j - x_j.mean(0) * x_i, None),
    "a roll": (lambda s, x_j, x_i, e: x_j.roll(1, 0) * x_i, None),
    "a transpose": (lambda s, x_j, x_i, e: (x_j.t() * x_j.t().sum(1, True)).t().mul_(2), None),
    "a branch": (lambda s, x_j, x_i, e: x_j * x_i if (x_j > 0).any() else x_j, None),
    "numpy": (lambda s, x_j, x_i, e: x_j * torch.from_numpy(x_i.detach().numpy()), None),
    "noise": (lambda s, x_j, x_i, e: x_j * torch.randn_like(x_i), None),
    "a mask": (masked, None),
    "sorted ids": (lambda s, x_j, x_i, e: x_j + s.ends[1].sort()[0][:, None], None),
    "complex": (lambda s, x_j, x_i, e: torch.complex(x_j, x_i).exp().real, None),
    "a hook": (hooked, None),
    "a force": (with_a_force, None),
    "a Function's view": (lambda s, x_j, x_i, e: Reversed.apply(x_j * x_i) + x_j, None),
    "a Function": (lambda s, x_j, x_i, e: Swish.apply(x_j * x_i)[:, :4].sin(), None),
    "a Function of an input": (lambda s, x_j, x_i, e: x_j * s.enc(Swish.apply(e)), None),
    "a Function in place": (lambda s, x_j, x_i, e: Doubled.apply(x_j * x_i) + x_j, None),
    "TorchScript": (lambda s, x_j, x_i, e: torch.jit.script(scripted)(x_j + x_i) * x_j, None),
    "TorchScript in place": (
        lambda s, x_j, x_i, e: torch.jit.script(scripted_edit)(x_j + x_i) * x_j,
        None,
    ),
    "resnorm": (lambda s, x_j, x_i, e: gf.resnorm(x_j * x_i), None),
}


@pytest.mark.parametrize("aggr", ["sum", "max"])
@pytest.mark.parametrize("name", MESSAGES)
def test_a_message(name, aggr):
    send, expected = MESSAGES[name]
    hows = check(Own(send, aggr=aggr), usual)
    assert expected in (None, hows) or aggr == "max"


@pytest.mark.parametrize("name", MESSAGES)
def test_a_message_when_edges_are_as_many_as_nodes_and_features(name):
    check(Own(MESSAGES[name][0], width=32), usual, inputs(32, 32, 32))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", [x for x in MESSAGES if x not in ("a hook", "a force")])
def test_a_message_without_gradients(name, mode):
    layer, data, outs = Own(MESSAGES[name][0]).double(), inputs(), []
    for one in (captured(layer), layer):
        torch.manual_seed(1)
        with mode():
            outs.append([one(data.x + 0, data.index + 0, data.attr + 0)])
    assert_same(*outs)
    assert not outs[0][0].requires_grad


def spread(index, like):
    return index[:, None].expand_as(like)


def clamped_power_mean(m, index, count):
    torch.clamp_(m := m + 0, 1e-3, 10)
    return scatter(m**2, index, 0, count, "mean").clamp_(1e-7, 10) ** 0.5


def into_the_old_result(m, index, count):
    out = m.new_ones(count, WIDTH)
    out.index_add_(0, index, m)
    out.scatter_add_(0, spread(index, m), m * m)
    return out


def reduced(how, include_self, start):
    return lambda m, index, count: m.new_full((count, WIDTH), start).scatter_reduce(
        0, spread(index, m), m, how, include_self=include_self
    )


AGGREGATIONS = {
    "a clamp in place": (clamped_power_mean, FUSED),
    "twice into one result": (into_the_old_result, FUSED),
    "a repeated index": (
        lambda m, i, n: m.new_zeros(n, WIDTH).scatter_add_(0, i[:, None].repeat(1, WIDTH), m),
        FUSED,
    ),
    "no count": (lambda m, index, count: scatter(m, index, 0), FUSED),
    "more rows": (lambda m, index, count: scatter(m, index, 0, count + 3), FUSED),
    "alpha": (lambda m, i, n: m.new_zeros(n, WIDTH).index_add(0, i, m, alpha=2), AS_IT_WAS),
    "by halves": (lambda m, index, count: scatter(m, index // 2, 0, count), AS_IT_WAS),
    "by columns": (lambda m, index, count: scatter(m.t(), index, 1, count, "max").t(), None),
    "a start among the maxima": (reduced("amax", True, 0.9), FUSED),
    "a start among the minima": (reduced("amin", True, -0.9), FUSED),
    "a start that is left out": (reduced("mean", False, 7.0), FUSED),
    "a start that is left out of a sum": (reduced("sum", False, 7.0), FUSED),
    "a start in a mean": (reduced("mean", True, 7.0), AS_IT_WAS),
    "a start that ties": (lambda m, *rest: reduced("amax", True, 1.0)(m / m.detach(), *rest), None),
}


@pytest.mark.parametrize("name", AGGREGATIONS)
def test_an_aggregation(name):
    gather, expected = AGGREGATIONS[name]
    assert expected in (None, check(Own(gine, gather), usual))


def with_ties(s, x_j, x_i, e):
    return (x_j - x_j.detach()) + (x_j + s.enc(e)).detach().round()


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "softmax", "std", "logsumexp"])
@pytest.mark.parametrize("dim_size", [None, NODES])
def test_torch_scatter(name, dim_size):
    function = getattr(pytest.importorskip("torch_scatter"), f"scatter_{name}")

    def gather(m, index, count):
        out = function(m, index, dim=0, dim_size=dim_size)
        if name in ("max", "min"):
            return out[0] + out[1] / EDGES
        return scatter(out * m, index, 0, count) if name == "softmax" else out

    send = with_ties if name in ("max", "min") else gine
    assert "as it was" not in check(Own(send, gather), usual) or name == "logsumexp"


@pytest.mark.parametrize("keeps", ["nothing", "the mask", "the messages"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_winner_equals_its_peak(keeps, autocast):
    def send(s, x_j, x_i, e):
        m = s.lin(x_j + x_i)
        peaks = scatter(m.detach(), s.ends[1], 0, NODES, "max")[s.ends[1]]
        s.state = m if keeps == "the messages" else None
        has_won = m == peaks
        s.mask = has_won if keeps == "the mask" else None
        return has_won.float()

    layer, data = captured(Own(send, aggr="max")), inputs()
    with torch.autocast("cpu", enabled=autocast):
        assert layer(data.x.float(), data.index)[:-2].all()


def test_torch_sparses_maximum_is_left_to_it():
    sparse = pytest.importorskip("torch_sparse")

    class Largest(pyg.MessagePassing):
        def forward(self, x, matrix):
            return self.propagate(matrix, x=x)

        def message_and_aggregate(self, adj_t, x):
            return sparse.matmul(adj_t, x, "max")

    def call(layer, data):
        return layer(data.x, sparse.SparseTensor.from_edge_index(data.index, None, (NODES, NODES)))

    assert check(Largest("max"), call) == AS_IT_WAS


def test_an_index_for_each_edge_looks_up_a_table():
    layer = Own(lambda s, x_j, x_i, e: (x_j + s.table(e)).relu())
    assert check(layer, lambda f, d: f(d.x, d.index, d.kind)) == FUSED


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("ids", [torch.int64, torch.int32])
def test_bipartite_input_in_both_flows(flow, ids):
    def call(layer, data):
        T = 20 if flow == "source_to_target" else NODES  # PyG's generated code mixes the sizes up
        index = torch.stack([data.index[0], data.index[1] % T]).to(ids)
        return layer((data.x, data.x[:T].cos()), index, data.attr)

    def gather(m, index, count):
        return m.new_zeros(count, WIDTH).index_add_(0, index, m)

    layer = Own(lambda s, x_j, x_i, e: gine(s, x_j, x_i, e) * x_i, gather, flow=flow)
    assert check(layer, call) == FUSED


def test_a_batch_of_feature_matrices():
    layer = Own(lambda s, x_j, x_i, e: (x_j * x_i).sin(), aggr="mean")
    assert check(layer, lambda f, d: f(torch.stack([d.x, 2 * d.x]), d.index)) == IN_CHUNKS


def test_an_edge_index_that_knows_its_size_and_order():
    def call(layer, data):
        index, order = EdgeIndex(data.index, sparse_size=(NODES, NODES)).sort_by("col")
        return layer(data.x, index, data.attr[order])

    assert check(Own(gine), call) == FUSED


@pytest.mark.parametrize("where", ["attribute", "list"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_what_a_layer_keeps_is_right_later(where, reentrant):
    def send(s, x_j, x_i, e):
        state = x_j * x_i + s.enc(e)
        s.log.append(state) if where == "list" else setattr(s, "state", state)
        return state.sigmoid() * x_j

    def call(layer, data):
        x = data.x + 0
        out = layer(x, data.index, data.attr)
        x.zero_()
        state = layer.log.pop() if where == "list" else vars(layer).pop("state")
        assert type(state) is torch.Tensor
        return out, checkpoint(layer.lin, state, use_reentrant=reentrant), state[::2] * 2

    check(Own(send), call)


@pytest.mark.parametrize("is_a_view", [False, True])
@pytest.mark.parametrize("where", ["attribute", "list"])
def test_a_kept_tensor_has_its_gradient(where, is_a_view):
    def send(s, x_j, x_i, e):
        state = (x_j * x_i).view(-1, 4, 4) if is_a_view else x_j * x_i
        s.log.append(state) if where == "list" else setattr(s, "state", state)
        return state.sin().flatten(1)

    def call(layer, data):
        out = usual(layer, data)
        state = layer.log.pop() if where == "list" else vars(layer).pop("state")
        return torch.autograd.grad(out.sum(), state, create_graph=True)

    check(Own(send), call)


@pytest.mark.parametrize("keeps_a_view", [False, True])
def test_a_kept_message_has_its_whole_gradient(keeps_a_view):
    def send(s, x_j, x_i, e):
        message = x_j * x_i
        s.log.append(message.view(-1, 4, 4) if keeps_a_view else message)
        return message

    def call(layer, data):
        out, message = usual(layer, data), layer.log.pop()
        return torch.autograd.grad(out.sum() + message.sin().sum(), message, create_graph=True)

    check(Own(send), call)


class Telling(pyg.MessagePassing):
    """It gives out its gates, after a scatter has read them."""

    def __init__(self, where):
        super().__init__()
        self.where, self.log = where, []

    def forward(self, x, edge_index, e):
        out, gate = self.propagate(edge_index, x=x, e=e)
        return out, self.log.pop() if self.where == "list" else vars(self).pop("gate", gate)

    def message(self, x_j, e):
        return x_j + e

    def aggregate(self, inputs, index, dim_size):
        gate = inputs.sigmoid()
        out = scatter(gate * inputs, index, 0, dim_size)
        if self.where == "list":
            self.log.append(gate)
        elif self.where == "attribute":
            self.gate = gate
        return out, gate if self.where == "result" else None


@pytest.mark.parametrize("where", ["list", "attribute", "result"])
def test_a_tensor_that_a_pass_has_bypassed_refuses_to_tell_part_of_its_gradient(where):
    data = inputs()
    out, gate = captured(Telling(where))(data.x, data.index, data.wide)
    for ask in (
        lambda: torch.autograd.grad(out.sum() + gate.sum(), gate),
        lambda: torch.autograd.grad(out.sum() + gate.sum(), gate.cpu()),
        lambda: (out.sum() + gate.sum()).backward(inputs=[gate]) or gate.grad,
        lambda: gate.register_hook(torch.neg),
        gate.retain_grad,
    ):
        with pytest.raises(RuntimeError, match="before its first use"):
            ask()


@pytest.mark.parametrize("where", ["list", "attribute", "result"])
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_a_tensor_that_a_pass_has_bypassed_feeds_the_next_layer(where, reentrant):
    def call(layer, data):
        x, gate = layer(data.x, data.index, data.wide)
        if reentrant is not None:
            return checkpoint(layer, x, data.index, gate, use_reentrant=reentrant)
        x, gate = layer(x, data.index, gate)
        summed = gf.aggregate(data.index, lambda x_j, x_i, e: x_j * e, source=x, edge=gate)
        return summed, gate * 2, gf.edge_softmax(gate, data.index)

    check(Telling(where), call)


def test_a_gradient_that_is_retained_within_can_be_read():
    def send(s, x_j, x_i, e):
        (state := x_j * x_i).retain_grad()
        s.log.append(state)
        return state.sin()

    layer, data = Own(send).double(), inputs()
    for one in (layers := [captured(layer), layer]):
        usual(one, data).sum().backward()
    assert_same(*([one.log[0].grad] for one in layers))


def test_a_hook_that_would_see_part_of_the_gradient_is_refused():
    def send(s, x_j, x_i, e):
        weights = softmax(score := x_j * x_i, s.ends[1], num_nodes=s.ends[2])
        score.register_hook(torch.neg)
        return weights

    with pytest.raises(RuntimeError, match="before its first use"):
        usual(captured(Own(send).double()), inputs())


def test_an_autograd_function_leaks_nothing_without_backward():
    layer, data = captured(Own(MESSAGES["a Function"][0]).double()), inputs()
    reference = weakref.ref(attr := data.attr + 0)
    layer(data.x, index := data.index + 0, attr)
    references = reference, weakref.ref(index)
    del attr, index
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_an_aggregation_with_batch_norm_after_a_gate():
    gate, mlp = nn.Linear(WIDTH, 1), pyg.MLP([WIDTH] * 3)
    check(pyg.SimpleConv(pyg.AttentionalAggregation(gate, mlp)), lambda f, d: f(d.x, d.index))


def test_an_edit_of_the_edge_features_reaches_the_caller():
    def send(s, x_j, x_i, e):
        before = x_j + e
        e += x_i
        return before * checkpoint(torch.sin, e, use_reentrant=True)

    def call(layer, data):
        state = data.wide + 0
        return layer(data.x, data.index, state), state

    check(Own(send), call)


@pytest.mark.parametrize("send", [gine, attending])
def test_node_features_may_change_before_backward(send):
    def call(layer, data):
        x = data.x + 0
        out = layer(x, data.index, data.attr)
        return x.add_(out).relu_()

    assert check(Own(send), call) == FUSED


def test_edge_features_that_change_before_backward_are_refused():
    data, layer = inputs(), captured(Own(lambda s, x_j, x_i, e: (x_j + e).sin()).double())
    out = layer(data.x, data.index, state := data.wide + 0)
    state.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("aggr", ["sum", "max", "softmax"])
@pytest.mark.parametrize("name", ["gine", "attention", "an MLP"])
def test_second_derivatives(name, aggr):
    def call(layer, data):
        return torch.autograd.grad(usual(layer, data).cos().sum(), data.x, create_graph=True)

    assert "as it was" not in check(Own(MESSAGES[name][0], aggr=aggr), call)


def through(reentrant, function, *given):
    if reentrant is None:
        return function(*given)
    return checkpoint(function, *given, use_reentrant=reentrant)


@pytest.mark.parametrize("mixes_edges", [True, False])
@pytest.mark.parametrize("inner", [None, True, False])
@pytest.mark.parametrize("outer", [None, True, False])
def test_checkpoints_around_and_inside_a_message(outer, inner, mixes_edges):
    def send(s, x_j, x_i, e):
        drops = outer is not None or inner is not None  # there the masks are torch's
        steps = [s.lin, nn.Tanh(), *[s.norm] * mixes_edges, *[s.drop] * drops]
        return through(inner, nn.Sequential(*steps), (x_j * x_i).sin()) * x_j

    check(Own(send), lambda f, d: through(outer, f, d.x, d.index, d.attr))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_layer_stays_fused(reentrant):
    hows = check(
        Own(gine, aggr="softmax"), lambda f, d: through(reentrant, f, d.x, d.index, d.attr)
    )
    assert hows == FUSED or (not reentrant and torch.__version__ < "2.8")


@pytest.mark.parametrize("fuses_dropout", [False, True])
def test_dropout_in_a_message_has_one_mask(fuses_dropout):
    layer = Own(lambda s, x_j, x_i, e: s.drop(x_j * e))
    layer, data = gf.accelerate(layer.double(), dropout=fuses_dropout), inputs()
    with listening() as hows:
        out = layer(data.x, data.index, data.wide)
    (grad,) = torch.autograd.grad(out.sum(), data.wide)
    assert hows == FUSED
    assert 0.45 < (grad == 0).double().mean() < 0.55
    torch.testing.assert_close(out, scatter(grad * data.wide, data.index[1], 0, NODES))


@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_autocast(aggr):
    layer, data = Own(MESSAGES["an MLP"][0], aggr=aggr), inputs()
    data.x = data.x.detach().float().requires_grad_()

    def call(layer, data):
        with torch.autocast("cpu"):
            return layer(data.x, data.index)

    exact = results(copy.deepcopy(layer).double(), lambda f, d: f(d.x.double(), d.index), data)
    theirs, ours = results(layer, call, data), results(captured(layer), call, data)
    assert ours[0].dtype == theirs[0].dtype == torch.bfloat16
    for x, y, z in zip(ours, theirs, exact, strict=True):
        assert z is None or (x - z).norm() <= 1.5 * (y - z).norm()


def test_an_error_is_pygs_and_leaves_nothing_behind():
    layer, data = captured(Own(gine).double()), inputs()
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes"):
        layer(data.x, data.index, data.wide)
    with pytest.raises((IndexError, ValueError), match=r"larger than 49|invalid 'dim_size'"):
        layer(data.x, data.index + 5, data.attr)
    assert check(Own(gine), usual) == FUSED


def test_a_call_frees_its_tensors_without_the_collector():
    layer, data = captured(Own(attending).double()), inputs()
    usual(layer, data)
    gc.disable()
    try:
        x, attr = data.x + 0, data.attr + 0
        references = weakref.ref(x), weakref.ref(attr)
        layer(x, data.index, attr).sum().backward()
        del x, attr
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


class Gated(pyg.MessagePassing):
    def __init__(self):
        super().__init__("sum")
        self.lin = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, edge_index, narrow):
        gate = self.edge_updater(edge_index, x=x, narrow=narrow)
        assert type(gate) is torch.Tensor
        return self.propagate(edge_index, x=x, gate=gate), gate

    def edge_update(self, x_i, x_j, narrow):
        gate = self.lin(torch.cat([x_i, x_j], 1)).sigmoid()
        return gate.mean(1, keepdim=True) if narrow else gate

    def message(self, x_j, gate):
        return gate * x_j


@pytest.mark.parametrize("narrow", [True, False])
def test_edge_update(narrow):
    hows = check(Gated(), lambda f, d: f(d.x, d.index, narrow))
    assert hows == (FUSED if narrow else FUSED | AS_IT_WAS)


def test_a_log_of_the_weights_holds_nothing_else():
    def send(s, x_j, x_i, e):
        s.log.append((weights := s.enc(e).sum(1, keepdim=True).sigmoid()).detach())
        return weights * x_j

    layer, data = captured(Own(send).double()), inputs()
    reference = weakref.ref(attr := data.attr + 0)
    layer(data.x, data.index, attr).sum().backward()
    del attr
    assert (reference(), type(layer.log[0])) == (None, torch.Tensor)


class OtherSignature(Own):
    def forward(self, x, edge_index, e):
        return self.propagate(x, adj=edge_index, e=e) + self.propagate(x=x, adj=edge_index, e=e)

    def propagate(self, x, adj, e):
        return pyg.MessagePassing.propagate(self, adj, x=x, e=e)


class ByName(Own):
    def forward(self, x, edge_index, e):
        return self.propagate(edge_index=edge_index, x=x, e=e, size=None)


def test_propagate_takes_the_arguments_that_it_took():
    assert check(OtherSignature(gine), usual) == AS_IT_WAS
    assert check(ByName(gine), usual) == FUSED


def test_a_captured_layers_class_makes_more_of_them():
    ours = type(captured(Own(gine)))(gine).double()
    (theirs := Own(gine)).double().load_state_dict(ours.state_dict())
    assert check(theirs, usual, ours=ours) == FUSED


def test_a_batch_of_gradients():
    layer, data = Own(gine, aggr="softmax").double(), inputs()
    found = [
        torch.autograd.functional.jacobian(
            lambda x, one=one: one(x, data.index, data.attr)[:2], data.x, vectorize=True
        )
        for one in (captured(layer), layer)
    ]
    assert_same(*([x] for x in found))


@pytest.mark.parametrize("width", [3, WIDTH])
def test_the_difference_of_far_points_keeps_its_digits(width):
    layer = Own(lambda s, x_j, x_i, e: s.lin(x_j - x_i).tanh(), width=width)
    far, index = torch.randn(NODES, width) + 1e6, inputs().index
    with listening() as hows:
        torch.testing.assert_close(captured(layer)(far, index), layer(far, index))
    assert hows == (FUSED if width == 3 else IN_CHUNKS)
