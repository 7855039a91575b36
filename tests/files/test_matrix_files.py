"""Matrix Market, and the .npz of a matrix or an edge_index."""

import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch

from graphfuse._tools.cli import main
from graphfuse._tools.cli.bench import read_graph
from graphfuse._tools.files.edges import check_size

MATRIX_MARKET = b"%%MatrixMarket matrix coordinate real general\n% note\n4 4 2\n1 2 0.5\n3 1 2.25\n"
ARRAY = b"%%MatrixMarket matrix array real "
SYMMETRIC = b"%%MatrixMarket matrix coordinate integer symmetric\n3 3 2\n2 1 -4\n3 3 -1\n"


def save_matrix(path):
    matrix = scipy.sparse.csr_array(([0.5, 2.25], ([0, 2], [1, 0])), shape=(4, 4))
    scipy.sparse.save_npz(path, matrix)


def save_arrays(path):
    np.savez(path, edge_index=[[1, 0], [0, 2]], edge_weight=[0.5, 2.25], num_nodes=4)


def save_narrow_arrays(path):
    index = np.array([[1, 0], [0, 2]], dtype=np.uint16)
    np.savez(path, edge_index=index, edge_weight=[0.5, 2.25], num_nodes=[4])


SAME_GRAPH = {
    "narrow.npz": save_narrow_arrays,
    "unsigned.mtx": MATRIX_MARKET.replace(b"real general", b"unsigned-integer general as saved"),
    "matrix.npz": save_matrix,
    "arrays.npz": save_arrays,
    "plain.mtx": MATRIX_MARKET,
    "packed.mtx.gz": gzip.compress(MATRIX_MARKET),
    "windows.MTX": b"\xef\xbb\xbf" + MATRIX_MARKET.replace(b"\n", b"\r\n"),
    "utf16.mtx": MATRIX_MARKET.decode().encode("utf-16"),
    "padded.mtx": b"\n" + MATRIX_MARKET + b"\n\n",
    "shouted.mtx": MATRIX_MARKET.upper(),
    "pasted.mtx": MATRIX_MARKET.replace(b" ", "\N{NO-BREAK SPACE}".encode()),
    "one-percent.mtx": MATRIX_MARKET[1:],
    "signed.mtx": MATRIX_MARKET.replace(b"3 1 2.25", b"+3 1 +0.225e+1"),
    "gaps.mtx": MATRIX_MARKET.replace(b"0.5\n", b"0.5\n \n\n"),
    "mislabelled.mtx": MATRIX_MARKET.replace(b"real", b"integer"),
}


@pytest.mark.parametrize("name", SAME_GRAPH)
def test_graph_files(tmp_path, name):
    content = SAME_GRAPH[name]
    content(tmp_path / name) if callable(content) else (tmp_path / name).write_bytes(content)
    index, weight, num_nodes = read_graph(tmp_path / name)
    assert (index.tolist(), num_nodes) == ([[1, 0], [0, 2]], 4)
    assert torch.equal(weight, torch.tensor([0.5, 2.25]))


def test_a_symmetric_matrix_with_negative_values(tmp_path, capsys):
    (tmp_path / "g.mtx").write_bytes(SYMMETRIC)
    index, weight, _ = read_graph(tmp_path / "g.mtx")
    edges = sorted(zip(*index.tolist(), weight.tolist(), strict=True))
    assert edges == [(0, 1, 4), (1, 0, 4), (2, 2, 1)]
    assert "using absolute values" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("absent.npz", None, "No such file"),
        ("graph.xlsx", b"PK", "expected a source"),
        ("text.npz", b"0,1\n", "not a zip"),
        ("cut.npz", b"PK\x03\x04", "truncated"),
        ("cut.mtx", MATRIX_MARKET[:-9], "truncated"),
        ("long.mtx", MATRIX_MARKET + b"2 2 1\n", "calls for 2 entries, but it has 3"),
        ("triangle.mtx", ARRAY + b"symmetric\n3 3\n1\n2\n", "truncated: its size calls for 6"),
        ("skew.mtx", ARRAY + b"skew-symmetric\n3 3\n1\n2\n", "truncated: its size calls for 3"),
        ("dense.mtx", ARRAY + b"general\n90000 90000\n1\n", "calls for 8,100,000,000"),
        ("empty.mtx", ARRAY + b"general\n0 0\n", "no nodes"),
        ("flat.mtx", ARRAY + b"general\n0 3\n", "square"),
        ("entries.mtx", MATRIX_MARKET.replace(b"4 4 2", b"4 4 2000000000"), "2,000,000,000"),
        ("nodes.mtx", MATRIX_MARKET.replace(b"4 4", b"50000000 50000000"), "50,000,000 nodes"),
        ("commas.mtx", MATRIX_MARKET.replace(b"0.5", b"0,5"), "line 4"),
        ("two-points.mtx", MATRIX_MARKET.replace(b"0.5", b"1.000.5"), "line 4"),
        ("spaced.mtx", b"\n\n" + MATRIX_MARKET.replace(b"2.25", b"2 000.25"), "line 7"),
        ("fortran.mtx", MATRIX_MARKET.replace(b"2.25", b"2.25-03"), "line 5"),
        ("no-column.mtx", MATRIX_MARKET.replace(b"1 2 0.5", b"1 2.5"), "line 4"),
        ("from-zero.mtx", MATRIX_MARKET.replace(b"1 2 0.5", b"0 2 0.5"), "counted from 1"),
        ("valued.mtx", MATRIX_MARKET.replace(b"real", b"pattern"), "says 'pattern'"),
        ("complex.mtx", MATRIX_MARKET.replace(b"real", b"complex"), "real, integer or pattern"),
        ("bare.mtx", b"4 4 1\n1 2\n", "must start like"),
        ("sizes.mtx", MATRIX_MARKET.replace(b"4 4 2", b"4,4,2"), "line 3"),
        ("overflow.mtx", MATRIX_MARKET.replace(b"0.5", b"1e300"), "float32"),
        ("both.mtx", SYMMETRIC.replace(b"3 3 -1", b"1 2 4"), "keep one triangle"),
        ("wide.mtx", MATRIX_MARKET.replace(b"4 4 2", b"4 5 2"), "square"),
    ],
)
def test_bad_graph_files_name_the_file_and_the_cause(tmp_path, capsys, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert main(["bench", str(tmp_path / name)]) == 1
    message = capsys.readouterr().err
    assert name in message
    assert cause in message


@pytest.mark.parametrize(
    ("symmetry", "values", "edges"),
    [("general", 9, 9), ("symmetric", 6, 9), ("skew-symmetric", 3, 6)],
)
def test_a_whole_array_is_read(tmp_path, symmetry, values, edges):
    (tmp_path / "g.mtx").write_bytes(ARRAY + f"{symmetry}\n3 3\n".encode() + b"+1.5\n" * values)
    assert read_graph(tmp_path / "g.mtx")[1].tolist() == [1.5] * edges


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"num_nodes": 2 * 10**9}, "2,000,000,000 nodes, and the limit for 1 entries is 4,194,304"),
        ({"edge_index": [[0], [214_328_887]]}, "214,328,888 nodes"),
        ({"num_nodes": 2.5}, "one whole number"),
        ({"format": "coo", "shape": [10**8] * 2, "data": [1], "row": [0], "col": [1]}, "limit"),
    ],
)
def test_sizes_in_an_npz(tmp_path, arrays, cause):
    np.savez(tmp_path / "g.npz", **{"edge_index": [[0], [1]]} | arrays)
    with pytest.raises(ValueError, match=cause):
        read_graph(tmp_path / "g.npz")


def test_the_limit_on_nodes_grows_with_the_entries():
    check_size(10**8, 10**8, 10**6)
    with pytest.raises(ValueError, match="is 100,000,000"):
        check_size(10**8 + 1, 10**8 + 1, 10**6)


@pytest.mark.parametrize("save", [save_matrix, save_arrays])
def test_unused_arrays_are_named(tmp_path, capsys, save):
    save(tmp_path / "g.npz")
    read_graph(tmp_path / "g.npz")
    assert not capsys.readouterr().err
    np.savez(tmp_path / "more.npz", **np.load(tmp_path / "g.npz"), weights=[3, 4])
    read_graph(tmp_path / "more.npz")
    assert "ignoring weights" in capsys.readouterr().err


RING = np.array([[0, 1, 2], [1, 2, 0]])


@pytest.mark.parametrize("name", ["A", "network", "W", "Problem", "dense"])
def test_matlab(tmp_path, name):
    matrix = scipy.sparse.csc_array(([1.0, 2.0, 3.0], RING[::-1]))
    saved = {
        "Problem": {"Problem": {"A": matrix, "name": "ring"}},
        "dense": {"A": matrix.toarray()},
    }
    scipy.io.savemat(tmp_path / "g.mat", saved.get(name, {name: matrix, "title": "ring"}))
    edges, weight, _ = read_graph(tmp_path / "g.mat")
    assert edges[:, weight.argsort()].tolist() == RING.tolist()


def test_one_array_of_edges(tmp_path):
    np.save(tmp_path / "a.npy", RING)
    np.save(tmp_path / "b.npy", RING.T)
    assert read_graph(tmp_path / "a.npy")[0].tolist() == RING.tolist()
    assert read_graph(tmp_path / "b.npy")[0].shape == (2, 6)
    for bad, cause in ((RING[:, :2], "not .2, 2."), (RING.astype(object), "allow_pickle")):
        np.save(tmp_path / "c.npy", bad)
        with pytest.raises(ValueError, match=cause):
            read_graph(tmp_path / "c.npy")
