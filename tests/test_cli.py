import gzip
import re

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch

from graphfuse._cli import graph_file, main

MATRIX_MARKET = b"%%MatrixMarket matrix coordinate real general\n% note\n4 4 2\n1 2 0.5\n3 1 2.25\n"
SYMMETRIC = b"%%MatrixMarket matrix coordinate integer symmetric\n3 3 2\n2 1 -4\n3 3 -1\n"


def test_info(capsys, cpp):
    assert main(["info"]) == 0
    assert re.search(r"cpp +works", capsys.readouterr().out)


def test_demo(capsys):
    assert main(["demo"]) == 0
    assert float(re.search(r"test accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) > 80


def test_bench(tmp_path, capsys):
    (tmp_path / "g.mtx").write_bytes(MATRIX_MARKET)
    assert main(["bench", str(tmp_path / "g.mtx"), "--width", "5", "--device", "cpu"]) == 0
    gaps = re.findall(r"differ by (\S+)", capsys.readouterr().out)
    assert len(gaps) == 3
    assert all(float(gap) < 1e-5 for gap in gaps)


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
    "mislabelled.mtx": MATRIX_MARKET.replace(b"real", b"integer"),
}


@pytest.mark.parametrize("name", SAME_GRAPH)
def test_graph_files(tmp_path, name):
    content = SAME_GRAPH[name]
    content(tmp_path / name) if callable(content) else (tmp_path / name).write_bytes(content)
    index, weight, num_nodes = graph_file.read(tmp_path / name)
    assert (index.tolist(), num_nodes) == ([[1, 0], [0, 2]], 4)
    assert torch.equal(weight, torch.tensor([0.5, 2.25]))


def test_a_symmetric_matrix_with_negative_values(tmp_path, capsys):
    (tmp_path / "g.mtx").write_bytes(SYMMETRIC)
    index, weight, _ = graph_file.read(tmp_path / "g.mtx")
    edges = sorted(zip(*index.tolist(), weight.tolist(), strict=True))
    assert edges == [(0, 1, 4), (1, 0, 4), (2, 2, 1)]
    assert "using absolute values" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("absent.npz", None, "No such file"),
        ("graph.csv", b"0,1\n", "expected a .npz"),
        ("text.npz", b"0,1\n", "not a zip"),
        ("cut.npz", b"PK\x03\x04", "cannot read"),
        ("cut.mtx", MATRIX_MARKET[:-9], "Truncated"),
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
