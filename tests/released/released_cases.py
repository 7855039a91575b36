"""How each stored thing is used: by write_files.py then, and by the tests now."""

import json
import os
import pickle
import shutil
from pathlib import Path

import torch
import torch_geometric.nn as pyg

import graphfuse as gf
import graphfuse.metrics
import graphfuse.models
import graphfuse.pyg
from support import assert_close

FILES = Path(__file__).with_name("files")
N, D = 7, 3
# Edge 0 -> 1 comes twice, node 2 has two loops, and node 6 has no edges.
EDGES = torch.tensor([[0, 0, 1, 2, 2, 2, 3, 4, 5, 5, 1], [1, 1, 0, 2, 2, 0, 4, 5, 3, 4, 2]])
BATCH = torch.tensor([0, 0, 0, 1, 1, 1, 1])
LABELS = torch.tensor([0, 1, 1, 0, 2, 2, 1])
TRAIN = "train --dataset ogbn-arxiv --norm resnorm --hidden 4 --K 2 --dropout 0 --epochs 3 --runs 2"


def wave(*shape):
    """Irregular values that depend on no random number generator."""
    return torch.arange(1, torch.Size(shape).numel() + 1).double().square().sin().view(shape)


def features(num_nodes=N):
    return (wave(num_nodes, D) + 0.5).requires_grad_()


def weights(num_edges=EDGES.shape[1]):
    return (wave(num_edges).abs() + 1).requires_grad_()


def with_gradients(out, inputs):
    """`out`, and its gradients in all the floating-point `inputs` as one vector."""
    inputs = [one for one in inputs if torch.is_tensor(one) and one.requires_grad]
    gradients = torch.autograd.grad(out, inputs, wave(*out.shape), materialize_grads=True)
    return {"output": out, "gradients": torch.cat([one.flatten() for one in gradients])}


def call(module, *inputs):
    parameters = dict(module.named_parameters())
    return with_gradients(module(*inputs), [*inputs, *map(parameters.get, sorted(parameters))])


def unpickle(name):
    path = FILES / name
    if path.suffix == ".pkl":
        return pickle.loads(path.read_bytes())
    return torch.load(path, weights_only=path.parent.name not in ("modules", "models"))


def check(results, name, folder=FILES):
    for what, value in json.loads((folder / "expected.json").read_text())[name].items():
        expected = torch.tensor(value, dtype=torch.float64)
        assert_close(results[what], expected, torch.float64, what=what)


def restore_ogb_cache(root):
    """The cache knows the raw files by size and time. These hold zeros, so only it can serve."""
    folder = Path(root, "ogbn_arxiv")
    for name, stamp in json.loads((FILES / "ogb_raw_files.json").read_text()).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(bytes(stamp["size"]))
        os.utime(folder / name, (stamp["mtime"],) * 2)
    shutil.copy(FILES / "ogb_cache.saved", folder / "graphfuse-v1.npz")


# Graphs

GRAPHS = {
    "unweighted.pkl": lambda: gf.Graph(EDGES, num_nodes=N),
    "weighted.pkl": lambda: gf.Graph(EDGES, weights().detach().float(), num_nodes=N),
    "rw_without_loops.saved": lambda: gf.Graph(
        EDGES, weights().detach(), num_nodes=N, normalization="rw", self_loops=False
    ),
    "unnormalized.saved": lambda: gf.Graph(EDGES.int(), num_nodes=N, normalization=None),
}


def use_graph(graph):
    x, weight = features(), weights()
    out = gf.gcn_plus(x, graph, K=2) + gf.propagate(x, graph.with_weights(weight))
    sizes = torch.tensor([graph.num_nodes, graph.num_edges])
    return {**with_gradients(out, [x, weight]), "sizes": sizes}


# Modules and models


def norm(**options):
    return gf.FusedResNorm(D, e=0.3, gamma=0.6, eps=1e-3, **options)


def tracking():
    return norm(track_running_stats=True, momentum=0.25)


def model(name, **options):
    return getattr(gf.models, name)(D, 4, 3, dropout=0.0, **options)


MODULES = {
    "modules/resnorm": lambda: norm(shift=False),
    "modules/resnorm_running": tracking,
    "modules/gcn_plus": lambda: gf.FusedGCNPlus(
        3, alpha=4.0, beta=0.01, normalization="rw", self_loops=False
    ),
    "modules/gcn_plus_running": lambda: gf.FusedGCNPlus(2, repulsion=0.2, norm=tracking()),
    "modules/gcn_plus_every_step": lambda: gf.FusedGCNPlus(2, norm=norm(), every_step=True),
    "modules/gcn_plus_dropout": lambda: gf.FusedGCNPlus(2, dropout=1.0),  # needs no random draw
    "modules/pyg_APPNP": lambda: gf.pyg.APPNP(3, 0.2),
    "modules/pyg_GCNConv": lambda: gf.pyg.GCNConv(D, 4, improved=True),
    "modules/pyg_GCN2Conv": lambda: gf.pyg.GCN2Conv(D, 0.2, 0.5, 2, shared_weights=False),
    "modules/pyg_LGConv": lambda: gf.pyg.LGConv(),
    "modules/pyg_SGConv": lambda: gf.pyg.SGConv(D, 4, K=2, cached=True),
    "modules/pyg_SSGConv": lambda: gf.pyg.SSGConv(D, 4, 0.2, K=2),
    "modules/accelerated": lambda: gf.accelerate(pyg.GCN(D, 3, 2, act="tanh", norm=tracking())),
    "models/GCN": lambda: model("GCN", norm="resnorm"),
    "models/GCNStar": lambda: model("GCNStar", norm="nodenorm", alpha=4.0, repulsion=0.3),
    "models/GraphSAGE": lambda: model("GraphSAGE", layers=3),
    "models/GATv2": lambda: model("GATv2", norm="pairnorm-resnorm"),
    "models/GCNPlus": lambda: model("GCNPlus", K=2, repulsion=0.3, normalization="rw"),
    "models/GCNPlus_every_step": lambda: model("GCNPlus", K=2, norm="resnorm", every_step=True),
    "models/APPNP": lambda: model("APPNP", K=2, alpha=4.0, norm="resnorm"),
}


def inputs_of(module):
    if isinstance(module, gf.FusedResNorm):
        return (features(),)
    if isinstance(module, pyg.GCN2Conv):
        return features(), features().cos(), EDGES, weights()
    if hasattr(module, "build_graph"):
        return features(), EDGES
    return features(), EDGES, weights()


def use_module(module):
    """Evaluates, then trains, which moves any running statistics."""
    results = {}
    for mode in ("eval", "train"):
        found = call(getattr(module, mode)(), *inputs_of(module))
        results |= {f"{mode} {what}": value for what, value in found.items()}
    return results | dict(module.named_buffers())


def use_sparse_features(x):
    classifier = unpickle("models/GCN.saved").train()
    return call(classifier, x.to("cpu"), EDGES)


# Functions

FUNCTIONS = {
    "node_stats": lambda f, x: torch.stack(f(x)),
    "resnorm": lambda f, x: f(x, BATCH),
    "gcn_plus_step": lambda f, x: f(x, x.cos(), EDGES, repulsion=0.2),
    "gcn_plus": lambda f, x: f(x, EDGES, K=2),
    "gcn_plus_resnorm": lambda f, x: f(x, EDGES, K=2),
    "propagate": lambda f, x: f(x, EDGES),
}
METRICS = {
    "accuracy": lambda f, x: f(x, LABELS),
    "accuracy_by_degree": lambda f, x: [g[2:] for g in f(x, LABELS, EDGES, bounds=(1, 2))],
    "accuracy_by_nstd": lambda f, x: f(x, LABELS, groups=2),
    "intra_class_rate": lambda f, x: f(LABELS, EDGES),
    "roc_auc": lambda f, x: f(x, (x.flip(0) > 0.5).double()),
    "smoothness_ratios": lambda f, x: f(x, EDGES),
    "smoothness_score": lambda f, x: f(x, EDGES),
}


def use_functions(functions):
    results = {}
    for name, use in FUNCTIONS.items():
        for path in (f"graphfuse.{name}", f"graphfuse.reference.{name}"):
            x = features()
            found = with_gradients(use(functions[path], x), [x])
            results |= {f"{path} {what}": value for what, value in found.items()}
    for name, use in METRICS.items():
        found = use(functions[f"graphfuse.metrics.{name}"], features().detach())
        results[name] = torch.as_tensor(found, dtype=torch.float64)
    return results


# Exported and traced programs: the inputs that each one is tried on


def smaller():
    return features(N - 2), EDGES[:, :8] % (N - 2), weights(8)


PROGRAMS = {
    "norms_cpp.pt2": lambda: (features(), BATCH),
    "norms_torch.pt2": lambda: (features(), BATCH),
    "propagation_cpp.pt2": lambda: (features(), EDGES, weights(), BATCH),
    "propagation_torch.pt2": lambda: (features(), EDGES, weights(), BATCH),
    "held_graph_cpp.pt2": lambda: (features(),),
    "dynamic_cpp.pt2": smaller,
    "pyg_loops_torch.pt2": lambda: (features(), EDGES, weights()),
    "traced_cpp.jit": smaller,
    "traced_torch.jit": smaller,
}


def load_program(name):
    if name.endswith(".jit"):
        return torch.jit.load(FILES / "programs" / name)
    return torch.export.load(FILES / "programs" / name).module()
