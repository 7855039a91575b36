"""Three plots that show what ResNorm and GCN+ do to a trained model's representations."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

import graphfuse as gf
from graphfuse import metrics
from graphfuse.models import NodeClassifier

from .loop import Trainer
from .safe_io import staged

_STEPS = (0, 1, 2, 4, 8, 16, 32, 64)
_COLOURS = ("#7f7f7f", "#0072b2", "#d55e00")

# For each norm: the one without ResNorm and the one with it that are compared.
_RIVALS = {
    "resnorm": ("none", "resnorm"),
    "pairnorm": ("pairnorm", "pairnorm-resnorm"),
    "pairnorm-resnorm": ("pairnorm", "pairnorm-resnorm"),
}


def draw(
    trainer: Trainer, model: NodeClassifier, seed: int, folder: Path, *, progress: bool = False
) -> list[Path]:
    """Plot a trained model beside a twin, trained here, that has ResNorm if it has not."""
    dataset, settings = trainer.dataset, trainer.settings
    logits = {}
    for norm in _RIVALS.get(settings.norm, (settings.norm, "resnorm")):
        trained = model
        if norm != settings.norm:
            twin = Trainer(dataset, replace(settings, norm=norm, every_step=False), trainer.device)
            trained = twin.fit(seed, progress=progress)[1]
        logits["no norm" if norm == "none" else norm] = trainer.predict(trained)

    edge_index = dataset.edge_index.to(trainer.device)
    with torch.no_grad():
        hidden = (trainer.x @ model.weights[0]).relu()
    figures = {
        "nstd.png": nstd_distribution(logits),
        "tail_to_head.png": tail_to_head(logits, trainer.y, edge_index, trainer.split(seed).test),
        "smoothness.png": smoothness(hidden, edge_index, settings.alpha, settings.repulsion),
    }
    for name, figure in figures.items():
        figure.suptitle(f"{settings.dataset}, {settings.model}, seed {seed}")
        with staged(folder / name) as scratch:
            figure.savefig(scratch, format="png", dpi=100)
    return [folder / name for name in figures]


def nstd_distribution(logits: dict[str, Tensor]) -> Figure:
    """Histograms of NStd over its mean, so that models of different scale can be compared."""
    figure, (axes,) = _panels(1)
    nstds = [gf.node_stats(values)[1].cpu() for values in logits.values()]
    relative = [nstd / nstd.mean() for nstd in nstds]
    limits = (0.0, max(float(values.max()) for values in relative))
    for label, values, colour in zip(logits, relative, _COLOURS, strict=False):
        axes.hist(values.numpy(), bins=80, range=limits, color=colour, alpha=0.6, label=label)
    axes.set(xlabel="NStd of the logits / its mean over the nodes", ylabel="nodes")
    axes.legend()
    return figure


def tail_to_head(logits: dict[str, Tensor], y: Tensor, edge_index: Tensor, nodes: Tensor) -> Figure:
    """Accuracy on ``nodes`` by degree and by NStd."""
    figure, (left, right) = _panels(2)
    for (label, values), colour in zip(logits.items(), _COLOURS, strict=False):
        by_degree = metrics.accuracy_by_degree(
            values, y, edge_index, nodes, bounds=_degree_bounds(edge_index, len(y))
        )
        by_nstd = metrics.accuracy_by_nstd(values, y, nodes)
        degrees = [
            f"{group.low}{f'-{group.high}' if group.high > group.low else ''}\nn={group.size}"
            for group in by_degree
        ]
        ranks = [str(rank + 1) for rank in range(len(by_nstd))]
        for axes, ticks, groups in ((left, degrees, by_degree), (right, ranks, by_nstd)):
            percent = [100 * group.accuracy for group in groups]
            axes.plot(ticks, percent, "o-", color=colour, label=label)
    left.set(xlabel="degree", ylabel="test accuracy (%)")
    right.set(xlabel="fifth of the nodes, from the smallest NStd up", ylabel="test accuracy (%)")
    right.legend()
    return figure


def smoothness(h: Tensor, edge_index: Tensor, alpha: float, repulsion: float) -> Figure:
    """Both papers' measures of the centred ``h`` after K steps of plain propagation and of GCN+."""
    graph = gf.Graph(edge_index, num_nodes=len(h))
    # "sym" scales a shared offset by sqrt(degree), which would swamp the distances in M_smooth.
    h = h - h.mean(0)
    curves: dict[str, Callable[..., Tensor]] = {
        "plain propagation": lambda K: gf.propagate(h, graph, [0.0] * K + [1.0])
    }
    for strength in sorted({0.0, repulsion}):
        label = f"GCN+, alpha {alpha:g}, repulsion {strength:g}"
        curves[label] = partial(gf.gcn_plus, h, graph, alpha=alpha, repulsion=strength)
    figure, (left, right) = _panels(2)
    ticks = [str(K) for K in _STEPS]
    for (label, propagated), colour in zip(curves.items(), _COLOURS, strict=False):
        scores, shares = [], []
        for K in _STEPS:
            z = propagated(K=K)
            scores.append(metrics.smoothness_score(z, graph))
            shares.append(metrics.smoothness_ratios(z, edge_index).m_smooth)
        left.plot(ticks, scores, "o-", color=colour, label=label)
        right.plot(ticks, shares, "o-", color=colour)
    steps = "K, steps applied to the first layer's output"
    left.set(xlabel=steps, ylabel="smoothness score (0 is over-smoothed)", yscale="log")
    right.set(xlabel=steps, ylabel="M_smooth = 1 - M_non_smooth", ylim=(0, None))
    left.legend()
    return figure


def _degree_bounds(edge_index: Tensor, nodes: int) -> list[int]:
    """Doubling bounds around the median degree, which is 3 on Cora and hundreds on proteins."""
    median = max(int(edge_index[0].bincount(minlength=nodes).median()), 4)
    return [median // 4, median // 2, median, 2 * median, 4 * median]


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    # A bare Figure needs no display and leaves pyplot's global state alone.
    figure = Figure(figsize=(5.2 * count, 3.6), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])
