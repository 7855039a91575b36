"""Runs the scripts in examples/, and checks what they claim."""

import runpy
from pathlib import Path

import pytest

from support import assert_close

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize(
    ("name", "least"), [("plain_pytorch", 0.9), ("pyg_layers", 0.7), ("mini_batches", 0.9)]
)
def test_an_example_learns(name, least):
    assert run(name)["accuracy"] >= least


def test_accelerate_example(capsys):
    found = run("accelerate_model")
    assert "convs.2  GCNConv" in capsys.readouterr().out
    assert found["before"][-1] < found["before"][0] / 2
    assert_close(found["after"], found["before"])


@pytest.fixture
def dgl(monkeypatch):
    monkeypatch.setenv("DGLBACKEND", "pytorch")  # or DGL writes its choice to the home folder
    return pytest.importorskip("dgl")


def test_dgl_graph_example(dgl):
    found = run("dgl_graph")
    assert_close(found["ours"], found["theirs"])


def test_dgl_blocks_example(dgl):
    found = run("dgl_blocks")
    assert all(block.num_src_nodes() > block.num_dst_nodes() for block in found["blocks"][1:])
    assert_close(found["ours"], found["theirs"])
    assert found["accuracy"] >= 0.9


def test_the_deepergcn_recipe():
    found = run("deepergcn")
    assert found["summary"].count("GENConv       fused") == 3
    assert found["accuracy"] >= 0.75
