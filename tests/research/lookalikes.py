"""Small generated data sets in the folder layouts of the real ones."""

import gzip
import pickle

import numpy as np
import scipy.sparse


def communities(nodes, classes, features, seed=0):
    """Labels, noisy bag-of-words features, and edges that mostly stay within a class."""
    rng = np.random.default_rng(seed)
    y = np.arange(nodes) % classes
    on_topic = np.arange(features) % classes == y[:, None]
    x = (rng.random((nodes, features)) < np.where(on_topic, 0.3, 0.1)).astype(np.float32)
    source = rng.integers(0, nodes, 3 * nodes)
    hop = classes * rng.integers(1, 20, len(source)) + (rng.random(len(source)) < 0.1)
    return x, y, np.stack([source, (source + hop) % nodes], axis=1)


def write_planetoid(root):
    """660 nodes: 60 to train on, 500 to validate on and 100 to test on."""
    x, y, edges = communities(660, 3, 30)
    folder = root / "Cora" / "raw"
    folder.mkdir(parents=True)
    test = np.random.default_rng(0).permutation(np.arange(560, 660))
    parts = {"graph": {node: edges[edges[:, 0] == node, 1].tolist() for node in range(660)}}
    for source, target in edges.tolist():
        parts["graph"][target].append(source)
    for prefix, rows in (("", slice(60)), ("all", slice(560)), ("t", test)):
        parts[f"{prefix}x"] = scipy.sparse.csr_matrix(x[rows])
        parts[f"{prefix}y"] = np.eye(3)[y[rows]]
    for name, value in parts.items():
        (folder / f"ind.cora.{name}").write_bytes(pickle.dumps(value))
    np.savetxt(folder / "ind.cora.test.index", test, fmt="%d")
    return folder


def write_physics(root):
    x, y, edges = communities(210, 3, 30)
    adjacency = scipy.sparse.csr_matrix((np.ones(len(edges)), edges.T), shape=(210, 210))
    matrices = {
        "attr": scipy.sparse.csr_matrix(3 * x),
        "adj": (adjacency + scipy.sparse.eye(210)).tocsr(),
    }
    arrays = {
        f"{name}_{part}": getattr(matrix, part)
        for name, matrix in matrices.items()
        for part in ("data", "indices", "indptr", "shape")
    }
    path = root / "Physics" / "raw" / "ms_academic_phy.npz"
    path.parent.mkdir(parents=True)
    np.savez(path, labels=y, **arrays)
    return path


def write_ogb(root, name, nodes=30):
    """Returns the folder and its tables. The last node has no edges."""
    rng = np.random.default_rng(0)
    edges = np.argwhere(np.triu(rng.random((nodes - 1, nodes - 1)) < 0.2, 1))
    if name == "ogbn-arxiv":
        edges = np.concatenate([edges, edges[:5, ::-1]])  # papers that cite each other
        split = "time"
        tables = {
            "raw/node-feat": rng.normal(size=(nodes, 128)).round(6),
            "raw/node-label": rng.integers(0, 40, (nodes, 1)),
        }
    else:
        split = "species"
        tables = {
            "raw/edge-feat": rng.random((len(edges), 8)).round(3),
            "raw/node-label": rng.integers(0, 2, (nodes, 112)),
        }
    tables |= {
        "raw/edge": edges,
        "raw/num-node-list": np.array([[nodes]]),
        "raw/num-edge-list": np.array([[len(edges)]]),
    }
    parts = np.array_split(rng.permutation(nodes)[:, None], 3)
    for part, ids in zip(("train", "valid", "test"), parts, strict=True):
        tables[f"split/{split}/{part}"] = ids
    folder = root / name.replace("-", "_")
    for stem, table in tables.items():
        path = folder / f"{stem}.csv.gz"
        path.parent.mkdir(parents=True, exist_ok=True)
        text = "".join(",".join(map(str, row)) + "\n" for row in table.tolist())
        path.write_bytes(gzip.compress(text.encode()))
    return folder, tables
