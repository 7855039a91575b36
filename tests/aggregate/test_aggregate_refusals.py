"""What `aggregate` refuses, and how it names the cause."""

import math

import pytest
import torch
from torch.nn import functional as F

import graphfuse as gf
from support import random_edges

N, E, D = 9, 30, 4
EDGES, X, BY_EDGE = random_edges(N, E), torch.randn(N, D, requires_grad=True), torch.randn(E, 1)
NOT_OF_ONE_EDGE = {
    "batch_norm": lambda x: F.batch_norm(x, None, None, torch.zeros(D), training=True),
    "mean": lambda x: x - x.mean(0),
    "softmax": lambda x: x.softmax(0),
    "cumsum": lambda x: x.cumsum(0),
    "roll": lambda x: x.roll(1, 0),
    "index": lambda x: x[x[:, 0] > 0.5],
    "slice": lambda x: x[:20],
    "mul": lambda x: x * BY_EDGE,
    "branch": lambda x: x if x[:, 0] > 0 else -x,
    "randn_like": lambda x: x + torch.randn_like(x),
    "rand": lambda x: x * torch.rand(len(x), 1),
    "arange": lambda x: x * torch.arange(len(x))[:, None],
    "div": lambda x: x / math.sqrt(len(x)),
    "sub": lambda x: x * (X[0] - math.sqrt(len(x))),
    "lift_fresh": lambda x: x / torch.tensor(len(x)).sqrt(),
    "mm": lambda x: x @ x.t(),
}


@pytest.mark.parametrize("api", [gf, gf.reference], ids=["fused", "reference"])
@pytest.mark.parametrize("name", NOT_OF_ONE_EDGE)
def test_a_message_that_is_no_function_of_one_edge(api, name):
    with pytest.raises(ValueError, match=name) as raised:
        api.aggregate(EDGES, lambda x_j, *_: NOT_OF_ONE_EDGE[name](x_j), source=X)
    assert "function of one edge" in str(raised.value)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"edge": BY_EDGE[1:]}, "edge has 29 rows, but the graph has 30"),
        ({"source": (X, X[1:])}, "a row for each source"),
        ({"target": X, "num_targets": 4}, "num_targets is 4, but target has 9"),
        ({"graph": gf.Graph(EDGES, num_nodes=12)}, "source has 9 rows"),
        ({"graph": gf.Graph(EDGES, BY_EDGE.abs(), num_nodes=N)}, "weights as `edge`"),
        ({"source": X[:3]}, "edge_index has the node id"),
        ({"source": None}, "at least one"),
        ({"reduce": ("sum", "softmax")}, "'softmax' alone"),
        ({"reduce": "softmax"}, "must return a pair"),
        ({"reduce": "softmax", "message": lambda x, *_: (x[:, :2], x)}, "leading axes"),
        ({"reduce": ("sum", "max"), "message": lambda x, *_: (x, x, x)}, "returns 3 tensors"),
        ({"message": lambda x, *_: x.t()}, "a row for each edge"),
        ({"edge": torch.full((E,), N), "message": lambda x, _, e: x * X[e]}, "outside its table"),
    ],
)
def test_arguments_that_do_not_fit(changes, problem, cpp):
    with pytest.raises(ValueError, match=problem):
        gf.aggregate(**{"graph": EDGES, "message": lambda x, *_: x, "source": X, **changes})


def test_a_backward_of_ones_own_is_not_ignored():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 1)
        backward = staticmethod(lambda _, grad: -grad)

    with pytest.raises(NotImplementedError, match="Reversed"):
        gf.aggregate(EDGES, lambda x, *_: Reversed.apply(x) * 2, source=X)
    out = gf.reference.aggregate(EDGES, lambda x, *_: Reversed.apply(x), source=X)
    assert torch.autograd.grad(out.sum(), X)[0].sum() == -E * D


def test_a_tensor_that_escapes_the_message_cannot_be_read():
    kept = []
    gf.aggregate(EDGES, lambda x, *_: kept.append(x) or x, source=X)
    with pytest.raises(ValueError, match="holds no values"):
        kept[0].sum()


def test_an_input_that_is_edited_before_backward_is_noticed():
    h = X * 1
    out = gf.aggregate(EDGES, lambda a, b, _: a * b, source=h, target=h)
    h += 1
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_torch_func_is_sent_to_the_reference():
    def loss(api, x):
        return api.aggregate(EDGES, lambda x_j, *_: 2 * x_j, source=x).sum()

    with pytest.raises(NotImplementedError, match=r"reference\.aggregate"):
        torch.func.grad(loss, 1)(gf, X.detach())
    assert torch.func.grad(loss, 1)(gf.reference, X.detach()).sum() == 2 * E * D


@pytest.mark.parametrize(
    "edit", [lambda x: x.register_hook(torch.neg), lambda x: setattr(x, "data", x * 2)]
)
def test_an_edit_that_could_not_be_recorded_is_not_ignored(edit):
    with pytest.raises(NotImplementedError, match="hook a gradient nor assign"):
        gf.aggregate(EDGES, lambda x, *_: (edit(x), x)[1], source=X)


def test_torchscript_is_right_in_every_call_or_refused():
    def swish(x):
        return x * torch.sigmoid(x)

    def gradient(function):
        out = gf.aggregate(EDGES, lambda a, b, e: a + function(a - b), source=X, target=X)
        return torch.autograd.grad(out.sum(), X)

    scripted = torch.jit.script(swish)
    for _ in range(4):
        torch.testing.assert_close(gradient(scripted), gradient(swish))
    warm = torch.jit.script(torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Sigmoid()))
    for _ in range(4):
        warm(X * 1).sum().backward()
    with pytest.raises(NotImplementedError, match="TorchScript"):
        gradient(warm)


def test_a_number_that_is_drawn_once_for_a_call_is_not_refused():
    def message(x_j, x_i, e):
        return x_j * (X[0] * 0 + torch.tensor(float(next(counter))))

    counter = iter(range(1, 10))
    torch.testing.assert_close(gf.aggregate(EDGES, message, source=X), gf.spmm(EDGES, X))
