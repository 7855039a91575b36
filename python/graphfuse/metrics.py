"""The measures of the ResNorm and GCN+ papers, none of which forms an N x N matrix.

Functions that take an ``edge_index`` read it as a simple undirected graph: direction, duplicates
and self loops are ignored. Sums over features are taken in float64, on the CPU if the device has
none, and nothing is differentiable. Labels are read as ``graphfuse train`` reads them: classes may
be ``[N, 1]`` or one-hot, and a NaN, an empty one-hot row or a negative class is no label. Negative
labels that may be classes, such as -1 beside 1, are refused.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import graphfuse as gf

from ._core.tensors import total_dtype

__all__ = [
    "Group",
    "Smoothness",
    "accuracy",
    "accuracy_by_degree",
    "accuracy_by_nstd",
    "intra_class_rate",
    "roc_auc",
    "smoothness_ratios",
    "smoothness_score",
]

_NO_LABEL = -100  # as in torch's losses


class Smoothness(NamedTuple):
    """The GCN+ paper's M_smooth and M_non_smooth, which sum to one."""

    m_smooth: float
    m_non_smooth: float


class Group(NamedTuple):
    """``size`` nodes whose degree or NStd runs from ``low`` to ``high``, both included."""

    low: float
    high: float
    size: int
    accuracy: float


def smoothness_score(x: Tensor, graph: object) -> float:
    """``trace(X^T (I - P) X)``, the ResNorm paper's Eq. 9. Near zero means over-smoothed.

    Args:
        x: [N, D].
        graph: anything that `graphfuse.propagate` takes. The paper's P is the default one.

    >>> round(metrics.smoothness_score(torch.eye(2), torch.tensor([[0, 1], [1, 0]])), 6)
    1.0
    """
    wide = _float64(_matrix(x, "x"))
    if wide.device != x.device:
        built = graph if isinstance(graph, gf.Graph) else gf.Graph(graph, num_nodes=len(x))
        graph = built.to(wide.device)
    return float((wide * (wide - gf.propagate(wide, graph))).sum())


def smoothness_ratios(x: Tensor, edge_index: Tensor) -> Smoothness:
    """The GCN+ paper's Eq. 5 and 6: the mean squared distance over linked pairs and over
    unlinked pairs, as shares of their sum. Both are NaN if all rows are equal.

    Args:
        x: [N, D].
        edge_index: [2, E].

    >>> metrics.smoothness_ratios(torch.tensor([[0.0], [0.0], [3.0]]), torch.tensor([[0], [1]]))
    Smoothness(m_smooth=0.0, m_non_smooth=1.0)
    """
    x = _float64(_matrix(x, "x"))
    nodes = len(x)
    pairs = _pairs(edge_index, nodes).to(x.device)
    linked = pairs.shape[1]
    unlinked = nodes * (nodes - 1) // 2 - linked
    if linked == 0 or unlinked == 0:
        raise ValueError(f"need both linked and unlinked pairs, got {linked} and {unlinked}")
    x = x - x[0]  # makes equal rows exactly zero, which subtracting the mean alone does not
    x = x - x.mean(0)
    squares = x.square().sum(1)
    adjacency = gf.Graph(pairs, num_nodes=nodes, normalization=None, self_loops=False)
    near = (_degree(pairs, nodes) * squares).sum() - 2 * (x * gf.propagate(x, adjacency)).sum()
    d_smooth = near.clamp(min=0) / linked
    d_non_smooth = (nodes * squares.sum() - near).clamp(min=0) / unlinked
    share = float(d_smooth / (d_smooth + d_non_smooth))
    return Smoothness(share, 1 - share)


def intra_class_rate(y: Tensor, edge_index: Tensor) -> Tensor:
    """For each node, the share of its labelled neighbours in its own class; NaN if it has none.

    Args:
        y: [N], each node's class. The result is [N] too.
        edge_index: [2, E].

    >>> metrics.intra_class_rate(torch.tensor([0, 0, 1]), torch.tensor([[0, 1], [1, 2]]))
    tensor([1.0000, 0.5000, 0.0000])
    """
    y = _classes(y)
    if y.dim() != 1:
        raise ValueError(f"y must hold one class per node, got shape {tuple(y.shape)}")
    _check_negatives(y, 2)
    pairs = _pairs(edge_index, len(y))
    pairs = pairs[:, (y >= 0)[pairs].all(0)]
    alike = pairs[:, y[pairs[0]] == y[pairs[1]]]
    return _degree(alike, len(y)) / _degree(pairs, len(y))


def accuracy(logits: Tensor, y: Tensor) -> float:
    """The share of right answers. Of several tasks it is the mean share, as OGB scores it.

    Args:
        logits: [N, classes], or [N, tasks].
        y: [N] classes, or [N, tasks] of 0 and 1. Rows with at most a single 1 are classes.

    >>> metrics.accuracy(torch.eye(2), torch.tensor([0, 0]))
    0.5
    """
    return _Answers.of(logits, y).accuracy()


def roc_auc(logits: Tensor, y: Tensor) -> float:
    """The mean ROC-AUC over the columns of ``y`` that hold both 0 and 1, as OGB scores it.

    Args:
        logits: [N, tasks].
        y: [N, tasks] of 0, 1 and NaN.

    >>> metrics.roc_auc(torch.tensor([[0.1], [0.5], [0.9]]), torch.tensor([[0], [1], [0]]))
    0.5
    """
    if _matrix(logits, "logits").shape != y.shape:
        raise ValueError(f"logits are {tuple(logits.shape)} but y is {tuple(y.shape)}")
    if len(strays := y[~_is_binary(y)]):
        raise ValueError(
            f"each label must be 0 or 1, or NaN for none, but one is {strays[0].item():g}"
        )
    areas = []
    for scores, labels in zip(logits.detach().T, y.T, strict=True):
        positive, negative = scores[labels == 1], scores[labels == 0].sort().values
        if len(positive) and len(negative):
            below = torch.searchsorted(negative, positive).sum()
            not_above = torch.searchsorted(negative, positive, right=True).sum()
            areas.append(int(below + not_above) / (2 * len(positive) * len(negative)))
    if not areas:
        raise ValueError("ROC-AUC needs a task with both a positive and a negative node")
    return float("nan") if (logits.isnan() & ~y.isnan()).any() else sum(areas) / len(areas)


def accuracy_by_degree(
    logits: Tensor,
    y: Tensor,
    edge_index: Tensor,
    nodes: Tensor | None = None,
    *,
    bounds: Sequence[int] = (1, 2, 4, 8, 16),
) -> list[Group]:
    """Accuracy from tail to head. Empty groups are left out.

    Args:
        logits, y: as in `accuracy`.
        edge_index: [2, E].
        nodes: the ids of those to count, or a mask [N]. By default, all.
        bounds: the groups' largest degrees. One more group takes the rest.

    >>> metrics.accuracy_by_degree(torch.eye(2), torch.tensor([0, 0]), torch.tensor([[0], [1]]))
    [Group(low=1, high=1, size=2, accuracy=0.5)]
    """
    if list(bounds) != sorted(set(bounds)):
        raise ValueError(f"bounds must increase, got {list(bounds)}")
    answers = _Answers.of(logits, y)
    chosen = answers.labelled_among(nodes)
    degree = _degree(_pairs(edge_index, len(y)), len(y))[chosen]
    group = torch.bucketize(degree, degree.new_tensor(bounds))
    members = [(group == g).nonzero()[:, 0] for g in range(len(bounds) + 1)]
    return _groups(degree, answers.at(chosen), members)


def accuracy_by_nstd(
    logits: Tensor, y: Tensor, nodes: Tensor | None = None, *, groups: int = 5
) -> list[Group]:
    """Accuracy in groups of equal size, from the smallest NStd of the logits up.

    Args:
        logits, y, nodes: as in `accuracy_by_degree`.
        groups: their number.

    >>> logits, y = torch.tensor([[0.0, 2.0], [8.0, 0.0]]), torch.tensor([0, 0])
    >>> [group.accuracy for group in metrics.accuracy_by_nstd(logits, y, groups=2)]
    [0.0, 1.0]
    """
    if groups < 1:
        raise ValueError(f"groups must be at least 1, got {groups}")
    answers = _Answers.of(logits, y)
    chosen = answers.labelled_among(nodes)
    nstd = _float64(logits.detach()[chosen]).std(1, correction=0)
    return _groups(nstd, answers.at(chosen), nstd.argsort(stable=True).tensor_split(groups))


class _Answers(NamedTuple):
    """Masks of shape ``[N, tasks]``; classes are one task."""

    right: Tensor
    labelled: Tensor
    undefined: Tensor  # labelled, but a logit is NaN

    @staticmethod
    def of(logits: Tensor, y: Tensor) -> "_Answers":
        nodes, columns = _matrix(logits, "logits").shape
        if columns > 1 and y.shape in ((nodes, 1), logits.shape):
            y = _classes(y)
        if y.shape == (nodes,):
            y = y.reshape(nodes, 1)
            if y.is_floating_point() and len(strays := y[y.frac().abs() > 0]):
                raise ValueError(f"labels must be classes, but one is {strays[0].item():g}")
            _check_negatives(y, columns)
            if (y >= columns).any():
                raise ValueError(
                    f"y has a class above {columns - 1}, the last column of logits; for one "
                    "logit per binary task, give y the shape of logits"
                )
            predicted, is_nan = logits.argmax(1, keepdim=True), logits.isnan().any(1, keepdim=True)
        elif y.shape == logits.shape and columns > 0 and _is_binary(y).all():
            predicted, is_nan = logits > 0, logits.isnan()
        else:
            raise ValueError(
                f"for logits of shape {tuple(logits.shape)}, y must be one class per node or one 0 "
                f"or 1 per logit; got shape {tuple(y.shape)}"
            )
        labelled = y >= 0
        return _Answers(predicted == y, labelled, is_nan & labelled)

    def at(self, nodes: Tensor) -> "_Answers":
        return _Answers(*(mask[nodes] for mask in self))

    def labelled_among(self, nodes: Tensor | None) -> Tensor:
        """Ids, from ids or a mask."""
        ids = torch.arange(len(self.right), device=self.right.device)
        ids = ids if nodes is None else ids[nodes]
        return ids[self.labelled[ids].any(1)]

    def accuracy(self) -> float:
        counts = zip(self.right.sum(0).tolist(), self.labelled.sum(0).tolist(), strict=True)
        shares = [right / labelled for right, labelled in counts if labelled]
        return sum(shares) / len(shares) if shares and not self.undefined.any() else float("nan")


def _is_binary(y: Tensor) -> Tensor:
    return (y == 0) | (y == 1) | y.isnan()


def _classes(y: Tensor) -> Tensor:
    """[N], from one column or from one-hot rows. Any other y is returned as it is."""
    if y.dim() != 2 or y.shape[1] == 0:
        return y
    if y.shape[1] == 1:
        return y[:, 0]
    is_one_hot = _is_binary(y).all(1) & (y.sum(1) == 1)
    is_empty = (y == 0).all(1) | ~(y >= 0).any(1)
    if not (is_one_hot | is_empty).all() or (y == 0).all():
        return y
    return (y == 1).long().argmax(1).where(is_one_hot, _NO_LABEL)


def _check_negatives(y: Tensor, num_classes: int) -> None:
    values = y[y == y].unique().tolist()
    fill_the_classes = values in ([-1, 1], [-1, 0, 1]) and len(values) == num_classes
    if fill_the_classes or sum(value < 0 for value in values) > 1:
        raise ValueError(
            f"the label {values[0]:g} may be a class, or stand for none; count the classes from 0, "
            f"and write NaN or {_NO_LABEL} for none"
        )


def _groups(key: Tensor, answers: _Answers, members: Sequence[Tensor]) -> list[Group]:
    return [
        Group(key[ids].min().item(), key[ids].max().item(), len(ids), answers.at(ids).accuracy())
        for ids in members
        if len(ids)
    ]


def _float64(x: Tensor) -> Tensor:
    return x.to(_float64_device(x.device)).double()


def _matrix(x: Tensor, name: str) -> Tensor:
    if x.dim() != 2:
        raise ValueError(f"{name} must be [N, D], got shape {tuple(x.shape)}")
    return x.detach()


def _pairs(edge_index: Tensor, nodes: int) -> Tensor:
    """Each linked pair of distinct nodes once, as ``[2, pairs]``."""
    if not isinstance(edge_index, Tensor) or edge_index.is_floating_point():
        raise TypeError("edge_index must be an integer tensor of shape [2, E]")
    if edge_index.dim() != 2 or len(edge_index) != 2:
        raise ValueError(f"edge_index must be [2, E], got shape {tuple(edge_index.shape)}")
    low, high = edge_index.aminmax(dim=0)
    if len(low) and (low.min() < 0 or high.max() >= nodes):
        raise ValueError(
            f"edge_index has ids from {int(low.min())} to {int(high.max())}, "
            f"but there are {nodes} nodes"
        )
    keys = (low.long() * nodes + high)[low != high].unique()
    return torch.stack([keys // nodes, keys % nodes])


def _degree(pairs: Tensor, nodes: int) -> Tensor:
    return pairs.flatten().bincount(minlength=nodes)


def _float64_device(device: torch.device) -> torch.device:
    return device if total_dtype(device) == torch.float64 else torch.device("cpu")
