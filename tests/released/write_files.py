"""Writes files/ with whichever graphfuse is importable. Those committed come from commit 3de2e1c.

    PYTHONPATH=<a built clone of the release>/python:tests python tests/released/write_files.py

Never write them again to make a test pass: users hold files like these. A later release adds its
own beside them.
"""

import gzip
import importlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import released_cases as cases
import torch
from released_cases import EDGES, FILES, N, features, weights

import graphfuse as gf


class Norms(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.running = trained(cases.tracking())

    def forward(self, x, batch):
        per_graph = gf.resnorm(x, batch, 2, e=0.2, gamma=0.7, shift=False)
        return torch.cat(
            [gf.resnorm(x), per_graph, self.running(x), torch.stack(gf.node_stats(x)).T], 1
        )


class Propagation(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.every_step = gf.FusedGCNPlus(2, repulsion=0.2, norm=cases.norm(), every_step=True)
        self.last_step = gf.FusedGCNPlus(3, beta=0.01, norm=cases.norm(), normalization="rw")
        self.plain = gf.FusedGCNPlus(2, alpha=4.0, normalization=None, self_loops=False)
        self.dropped = gf.FusedGCNPlus(2, dropout=1.0)  # has a seed, on which nothing depends

    def forward(self, x, edges, weight, batch):
        results = [
            self.every_step(x, edges, weight, batch, 2),
            self.last_step(x, edges),
            self.plain(x, edges, weight),
            self.dropped(x, edges),
            gf.gcn_plus_step(x, x.cos(), edges, repulsion=0.3),
            gf.propagate(x, edges, (0.5, 0.0, -1.0)),
        ]
        return torch.cat(results, 1)


class HeldGraph(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.graph = gf.Graph(EDGES, weights().detach(), num_nodes=N, normalization="rw")

    def forward(self, x):
        return gf.gcn_plus_resnorm(x, self.graph, K=2, repulsion=0.1)


class AnySize(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.smooth = gf.FusedGCNPlus(2, repulsion=0.2, norm=cases.norm(), every_step=True)

    def forward(self, x, edges, weight):
        return gf.resnorm(self.smooth(x, edges, weight)) * gf.node_stats(x)[1][:, None]


class PygLoops(torch.nn.Module):
    """The loop rules "last", "add" and "none"."""

    def __init__(self):
        super().__init__()
        self.conv = trained(gf.pyg.GCNConv(cases.D, 4, improved=True))
        self.bare = gf.pyg.LGConv()

    def forward(self, x, edges, weight):
        matrix = torch.sparse_coo_tensor(edges.flip(0), weight.detach(), (N, N))
        return torch.cat(
            [self.conv(x, edges, weight), self.conv(x, matrix), self.bare(x, edges)], 1
        )


def trained(module):
    """In evaluation mode, with no parameter or running statistic at its first value."""
    module.double()
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    x, *others = cases.inputs_of(module)
    module(2 * x + 1, *others)
    return module.eval()


def store(name, thing):
    path = FILES / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(thing, protocol=4))
    else:
        torch.save(thing, path)
    return thing


def write_pickles():
    for name, build in cases.GRAPHS.items():
        yield f"graphs/{name}", cases.use_graph(store(f"graphs/{name}", build()))
    states = {}
    for name, build in cases.MODULES.items():
        build()  # the first PyG layer of each class keeps PyG's source text, and would store it
        module = store(f"{name}.saved", trained(build()))
        states[name] = pickle.loads(pickle.dumps(module.state_dict()))
        yield name, cases.use_module(module)
    store("state_dicts.saved", states)
    sparse = gf.models.SparseFeatures(cases.wave(N, cases.D).relu())
    yield "sparse_features", cases.use_sparse_features(store("sparse_features.pkl", sparse))

    functions = {}
    for path in ("graphfuse", "graphfuse.reference", "graphfuse.metrics"):
        module = importlib.import_module(path)
        members = {f"{path}.{name}": getattr(module, name) for name in module.__all__}
        functions |= {name: value for name, value in members.items() if callable(value)}
    yield "functions", cases.use_functions(store("functions.pkl", functions))


def export(path, module, inputs, dynamic_shapes):
    program = torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes)
    for node in program.graph.nodes:  # these hold the paths of source files
        node.meta.pop("stack_trace", None)
        node.meta.pop("from_node", None)
    torch.export.save(program, path)


def trace(path, module, inputs):
    with tempfile.TemporaryDirectory() as folder:
        whole = Path(folder, path.name)
        torch.jit.save(torch.jit.trace(module, inputs), whole)
        with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as copy:
            for member in source.infolist():
                if not member.filename.endswith(".debug_pkl"):  # stack traces
                    copy.writestr(member, source.read(member))


def write_programs():
    (FILES / "programs").mkdir()
    nodes, edges = torch.export.Dim("nodes", min=2), torch.export.Dim("edges", min=2)
    kinds = {"norms": Norms, "propagation": Propagation, "held_graph": HeldGraph}
    kinds |= {"dynamic": AnySize, "traced": AnySize, "pyg_loops": PygLoops}
    for name, inputs in cases.PROGRAMS.items():
        path = FILES / "programs" / name
        kind, backend = path.stem.rsplit("_", 1)
        with gf.use_backend(backend):
            module = kinds[kind]()
            if kind == "traced":
                trace(path, module, (features(), EDGES, weights()))
            elif kind == "dynamic":
                sizes = {0: nodes}, {1: edges}, {0: edges}
                export(path, module, (features(), EDGES, weights()), sizes)
            else:
                export(path, module, inputs(), None)
            yield f"programs/{name}", cases.call(module, *inputs())


def write_training():
    """A made-up data set in OGB's layout, the cache that training leaves, and the train JSON."""
    tables = {
        "raw/node-feat": cases.wave(N, 128).mul(4).round().div(4),
        "raw/node-label": cases.LABELS[:, None],
        "raw/edge": EDGES.T,
        "raw/num-node-list": torch.tensor([[N]]),
        "raw/num-edge-list": torch.tensor([[EDGES.shape[1]]]),
        "split/time/train": torch.tensor([[0], [1], [4]]),
        "split/time/valid": torch.tensor([[2], [5]]),
        "split/time/test": torch.tensor([[3], [6]]),
    }
    with tempfile.TemporaryDirectory() as root:
        folder, stamps = Path(root, "ogbn_arxiv"), {}
        for position, (stem, table) in enumerate(tables.items()):
            path = folder / f"{stem}.csv.gz"
            path.parent.mkdir(parents=True, exist_ok=True)
            text = "".join(",".join(map(str, row)) + "\n" for row in table.tolist())
            path.write_bytes(gzip.compress(text.encode()))
            os.utime(path, (10**9 + position,) * 2)
            stamps[f"{stem}.csv.gz"] = {"size": path.stat().st_size, "mtime": 10**9 + position}
        paths = ["--root", root, "--json", FILES / "train.json"]
        subprocess.check_call([sys.executable, "-m", "graphfuse", *cases.TRAIN.split(), *paths])
        shutil.copy(folder / "graphfuse-v1.npz", FILES / "ogb_cache.saved")
    (FILES / "ogb_raw_files.json").write_text(json.dumps(stamps, indent=2) + "\n")


def rounded(value):
    return [*map(rounded, value)] if isinstance(value, list) else float(f"{value:.14g}")


def write_expected(folder, results_by_name):
    lines = []
    for name, results in results_by_name:
        values = {what: rounded(value.tolist()) for what, value in results.items()}
        lines.append(f'"{name}":{json.dumps(values, separators=(",", ":"))}')
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    FILES.mkdir()
    torch.manual_seed(0)
    write_expected(FILES, [*write_pickles(), *write_programs()])
    write_training()


if __name__ == "__main__":
    main()
