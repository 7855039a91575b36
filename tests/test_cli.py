import re

import pytest
import torch

from graphfuse._tools.cli import demo, main

MATRIX_MARKET = b"%%MatrixMarket matrix coordinate real general\n% note\n4 4 2\n1 2 0.5\n3 1 2.25\n"


def test_info(capsys, cpp):
    assert main(["info"]) == 0
    assert re.search(r"cpp +works", capsys.readouterr().out)


@pytest.mark.slow
def test_demo(capsys):
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    assert float(re.search(r"test accuracy: ([\d.]+)%", out)[1]) > 80
    assert len(re.findall(r"(gather and scatter|loop) +[\d.]+ ms +\d+ MB +[\d.]+x", out)) == 3


@pytest.mark.parametrize(("name", "content"), [("g.mtx", MATRIX_MARKET), ("g.csv", b"7,9\n9,30\n")])
def test_bench(tmp_path, capsys, name, content):
    (tmp_path / name).write_bytes(content)
    assert main(["bench", str(tmp_path / name), "--width", "5", "--device", "cpu"]) == 0
    gaps = re.findall(r"differ by (\S+)", capsys.readouterr().out)
    assert len(gaps) == 3
    assert all(float(gap) < 1e-5 for gap in gaps)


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
