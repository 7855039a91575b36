"""The attention functions, from PyG's and from DGL's ops. Inputs are in graphfuse's order."""

from torch.nn.functional import leaky_relu
from torch_geometric.utils import scatter, softmax

SLOPE = 0.2


def by_pyg(name, edges, *inputs, kept=None):
    """As PyG's layers compute it. `kept` is a dropout mask, already rescaled."""
    (first, second, third), (source, target), size = inputs, edges, len(inputs[0])
    messages = (third if name == "dot_attention" else first).index_select(0, source)
    if name == "gat":
        score = leaky_relu(second.index_select(0, source) + third.index_select(0, target), SLOPE)
    elif name == "gatv2":
        score = (leaky_relu(messages + second.index_select(0, target), SLOPE) * third).sum(-1)
    else:
        score = (first.index_select(0, target) * second.index_select(0, source)).sum(-1)
        score = score * first.shape[-1] ** -0.5
    weights = softmax(score, target, num_nodes=size)
    weights = weights if kept is None else weights * kept
    return scatter(messages * weights[..., None], target, 0, size)


def by_dgl(name, built, first, second, third):
    from dgl import ops

    if name == "gat":
        score = leaky_relu(ops.u_add_v(built, second[..., None], third[..., None]), SLOPE)
    elif name == "gatv2":
        score = (leaky_relu(ops.u_add_v(built, first, second), SLOPE) * third).sum(-1, keepdim=True)
    else:
        score = ops.u_dot_v(built, second, first * first.shape[-1] ** -0.5)
    value = third if name == "dot_attention" else first
    return ops.u_mul_e_sum(built, value, ops.edge_softmax(built, score))
