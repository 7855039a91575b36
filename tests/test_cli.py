import gzip
import re

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch

from graphfuse._cli import demo, graph_file, limits, main

MATRIX_MARKET = b"%%MatrixMarket matrix coordinate real general\n% note\n4 4 2\n1 2 0.5\n3 1 2.25\n"
ARRAY = b"%%MatrixMarket matrix array real "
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
    "signed.mtx": MATRIX_MARKET.replace(b"3 1 2.25", b"+3 1 +0.225e+1"),
    "gaps.mtx": MATRIX_MARKET.replace(b"0.5\n", b"0.5\n \n\n"),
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
    assert graph_file.read(tmp_path / "g.mtx")[1].tolist() == [1.5] * edges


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
        graph_file.read(tmp_path / "g.npz")


def test_the_limit_on_nodes_grows_with_the_entries():
    limits.check_nodes(10**8, 10**6)
    with pytest.raises(ValueError, match="is 100,000,000"):
        limits.check_nodes(10**8 + 1, 10**6)


@pytest.mark.parametrize("save", [save_matrix, save_arrays])
def test_unused_arrays_are_named(tmp_path, capsys, save):
    save(tmp_path / "g.npz")
    graph_file.read(tmp_path / "g.npz")
    assert not capsys.readouterr().err
    np.savez(tmp_path / "more.npz", **np.load(tmp_path / "g.npz"), weights=[3, 4])
    graph_file.read(tmp_path / "more.npz")
    assert "ignoring weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [f"bench g.mtx --{flag}" for flag in ("width", "steps", "rounds")]
    + [f"train --{flag}" for flag in ("hidden", "layers", "K", "runs", "epochs", "patience")],
)
def test_size_flags_have_limits(capsys, line):
    size = 10**19 if line.endswith(("epochs", "patience")) else 10**9
    assert main([*line.split(), str(size)]) == 1
    assert f"{line.split()[-1]} is {size:,}, and the limit is" in capsys.readouterr().err


def test_sizes_that_together_outgrow_the_memory(tmp_path, capsys):
    (tmp_path / "g.mtx").write_bytes(MATRIX_MARKET.replace(b"4 4", b"4000000 4000000"))
    assert main(["bench", str(tmp_path / "g.mtx"), "--width", "65536", "--device", "cpu"]) == 1
    assert "65,536 on 4,000,000 nodes needs at least 6,291.5 GB" in capsys.readouterr().err


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("run", "status", "text"),
    [
        (lambda _: throw(KeyboardInterrupt), 130, "interrupted"),
        (lambda _: throw(MemoryError), 1, "error: out of memory"),
        (lambda _: torch.empty(2**60), 1, "error: out of memory"),
    ],
)
def test_a_command_that_is_stopped_prints_one_line(monkeypatch, capsys, run, status, text):
    monkeypatch.setattr(demo, "run", run)
    assert main(["demo"]) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"graphfuse demo: {text}")
