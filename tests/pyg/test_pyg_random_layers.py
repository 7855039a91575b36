"""Seeded random messages, in which what is recorded and what needs values come in any order."""

import os
import random
import re

import pytest
import torch
from captured_cases import NODES, WIDTH, assert_same, captured, inputs, results
from test_pyg_own_layers import Own, Reversed, Swish
from torch_geometric.utils import scatter, softmax

# Each line makes `new`, or edits `a`. All are [E, WIDTH], but for `score`, which is [E, 1].
STEPS = [
    *("new = a + b", "new = a * b.tanh()", "new = a.sigmoid()", "new = s.lin(a)", "new = a.sin()"),
    *("new = a * score.sigmoid()", "new = a - score", "new = a + s.enc(e)", "new = a.clone()"),
    *("new = x[sources]", "new = x.index_select(0, targets)", "new = s.lin(a + b).tanh()"),
    *("score = (a * b).mean(1, keepdim=True)", "score = a[:, 3:4]", "score = score.tanh()"),
    "score = softmax(score, targets, num_nodes=NODES)",
    "new = scatter(a, targets, 0, NODES, 'mean')[sources]",
    "new = a / scatter(b.sigmoid(), sources, 0, NODES)[sources].add(1)",
    # Views
    *("new = a.view(-1, WIDTH)", "new = a.detach()", "new = a[:, None].squeeze(1)"),
    "new = torch.cat(a.chunk(2, 1)[::-1], 1)",
    "new = a.view(-1, 4, 4); new.transpose_(1, 2); new = new.reshape(-1, WIDTH)",
    "new = a.sum(1); new.unsqueeze_(1); new = new.expand(-1, WIDTH * new.dim() // 2) / 4",
    # Edits
    *("a += b", "a[:, :4] *= 0.5", "a[:, 5] = b[:, 6]", "a.view(-1).add_(0.25)", "a[::2] += 1"),
    *("with torch.no_grad(): a += 0.5", "a -= a.mean(0)", "e += score"),
    "new = torch.ones(a.shape).double(); b = b + new; new += a; new = new * b",
    "new = a + b; b = new + 1; new.data.clamp_(-1, 1); new = new + b",
    "new = (a + 1).view(a.shape); new.data = new.data.sign()",
    # Values
    *("new = s.norm(a)", "new = a - a.max()", "assert not a.isnan().any()", "score.sum().item()"),
    *("new = a.roll(1, 0)", "new = a + torch.randn_like(b.contiguous())", "s.state = a"),
    *("s.state = score", "s.log.append(score.detach())"),
    # Gradients
    *("new = Swish.apply(a)", "new = Reversed.apply(a)"),
    "new = a * 1; new.requires_grad and new.register_hook(lambda g: g if g is None else 3 * g)",
    "new = (a * 1).view(a.shape); b = new.cos(); "
    "new.requires_grad and new.register_hook(lambda g: g if g is None else -g); new = new + b",
]


def message_of(seed):
    rng, names, lines = random.Random(seed), ["x_j", "x_i"], []
    for step in rng.choices(STEPS, k=rng.randint(2, 8)):
        lines += [f"a, b = {rng.choice(names)}, {rng.choice(names)}", step]
        if step.startswith("new"):
            names.append(f"v{len(lines)}")
            lines.append(f"{names[-1]} = new")
        if len(names) > 2 and rng.random() < 0.2:
            lines.append(f"del {names.pop(rng.randrange(len(names) - 1))}")
    return "\n    ".join(
        [
            "def send(s, x_j, x_i, e):",
            "x, (sources, targets, _), score = s.nodes[0], s.ends, e[:, :1]",
            *lines,
            f"return {names[-1]} * score + {rng.choice(names)}",
        ]
    )


def call(layer, data):
    layer.nodes, e = [data.x], data.attr + 0
    out = layer(data.x, data.index, e)
    return out, e, vars(layer).pop("state", None), layer.log


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPHFUSE_TEST_EXAMPLES", "300"))))
def test_a_random_message(seed):
    names = {"NODES": NODES, "WIDTH": WIDTH, "Swish": Swish, "Reversed": Reversed, "torch": torch}
    names |= {"scatter": scatter, "softmax": softmax}
    data = inputs()
    if seed % 2:  # nodes without edges take another way
        data.index = torch.arange(data.index.shape[1]).remainder(NODES).repeat(2, 1)
        data.index[0] = data.index[0, torch.randperm(data.index.shape[1])]
    for attempt in range(100):
        exec(source := message_of(100 * seed + attempt), names)
        layer = Own(names["send"], aggr=("sum", "mean", "softmax")[seed % 3]).double()
        ours = captured(layer)
        try:
            expected = results(layer, call, data)
            break
        except RuntimeError:  # autograd forbids many edits
            for x in vars(data).values():
                x.grad = None
    print(source)
    try:
        found = results(ours, call, data)
    except RuntimeError as error:
        if not re.search("modified by an inplace|changed in place after", str(error)):
            raise
        pytest.skip("it edits what a message has read, which docs/pyg.md rules out")
    assert_same(found, expected)
