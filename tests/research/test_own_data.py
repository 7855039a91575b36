"""`graphfuse train --dataset FILE`"""

import json
from dataclasses import replace

import lookalikes
import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from graphfuse._tools.cli import main
from graphfuse._tools.cli.bench import read_graph
from graphfuse._tools.train import own_data
from graphfuse._tools.train.loop import Trainer
from graphfuse._tools.train.settings import with_defaults

N = 300
X, Y, PAIRS = lookalikes.communities(N, 3, 30)
PART = np.arange(N) // 100
MASKS = {f"{name}_mask": np.equal(PART, i) for i, name in enumerate(("train", "val", "test"))}


@pytest.fixture
def save(tmp_path):
    def save(**changes):
        arrays = {"edge_index": PAIRS.T, "x": X, "y": Y} | changes
        np.savez(tmp_path / "g.npz", **{k: v for k, v in arrays.items() if v is not None})
        return tmp_path / "g.npz"

    return save


@pytest.fixture
def train(tmp_path):
    def train(path, flags=""):
        result = tmp_path / "result.json"
        words = f"train --model gcn --norm resnorm --epochs 30 {flags}".split()
        status = main([*words, "--dataset", str(path), "--json", str(result)])
        return json.loads(result.read_text()) if status == 0 else None

    return train


def test_each_format_is_the_same_data_set(tmp_path, save):
    expected = own_data.load(save(**MASKS))
    assert [ids.tolist() for ids in expected.public_splits[0]] == np.arange(N).reshape(
        3, -1
    ).tolist()
    assert {*map(tuple, expected.edge_index.T.tolist())} == {
        pair for a, b in PAIRS.tolist() for pair in ((a, b), (b, a))
    }
    tensors = {k: torch.from_numpy(v) for k, v in ({"x": X, "y": Y} | MASKS).items()}
    torch.save(data := Data(edge_index=torch.from_numpy(PAIRS.T), **tensors), tmp_path / "a.pt")
    data.x, data.y = data.x.to_sparse_csr(), data.y[:, None].float()
    torch.save(data, tmp_path / "b.pt")
    masks = {f"{name}s": mask[None] for name, mask in MASKS.items()}
    np.savez(tmp_path / "c.npz", edges=PAIRS, node_features=X, node_labels=Y, **masks)
    for name in ("a.pt", "b.pt", "c.npz"):
        actual = own_data.load(tmp_path / name)
        for field in ("x", "edge_index", "y", "public_splits"):
            torch.testing.assert_close(getattr(actual, field), getattr(expected, field))


def test_edges_listed_once_are_mirrored_for_the_benchmark_too(tmp_path):
    np.savez(tmp_path / "g.npz", edges=[[0, 1], [1, 0], [2, 2], [1, 2]], edge_weight=[1, 2, 3, 4])
    edges, weight, _ = read_graph(tmp_path / "g.npz")
    assert (edges.tolist(), weight.tolist()) == (
        [[0, 1, 2, 1, 2], [1, 0, 2, 2, 1]],
        [1, 2, 3, 4, 4],
    )


def test_the_last_nodes_may_have_no_edges(save):
    assert len(own_data.load(save(edge_index=[[0], [1]])).y) == N


def test_a_file_without_splits_gets_seeded_ones_and_says_so(tmp_path, train, capsys):
    result = train(path := lookalikes.write_physics(tmp_path), "--runs 2")
    assert "it has no splits, so each seed draws 60%" in capsys.readouterr().err
    assert (result["metric"], result["settings"]["split"]) == ("accuracy", "random")
    assert result["test_mean"] > 80
    dataset = own_data.load(path)
    split = dataset.proportional_split(1)
    assert [dataset.y[ids].bincount().tolist() for ids in split] == [[42] * 3, [14] * 3, [14] * 3]
    assert len(torch.cat(split).unique()) == 210
    assert torch.equal(split.test, dataset.proportional_split(1).test)
    assert not torch.equal(split.test, dataset.proportional_split(2).test)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_seeds_take_a_files_splits_in_turn(save, axis):
    train, val, test = MASKS.values()
    both = {"train_mask": np.stack([train, val], axis), "val_mask": np.stack([val, train], axis)}
    path = save(**both, test_mask=test)
    trainer = Trainer(own_data.load(path), with_defaults(dataset=str(path)), torch.device("cpu"))
    assert [int(trainer.split(seed).train[0]) for seed in range(3)] == [0, 100, 0]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (Y * 10 + 5, Y),
        (np.array(["007", "NA", "é"])[Y], Y),
        (np.eye(3)[Y], Y),
        (np.where(PART[:, None] == 0, np.nan, np.eye(3)[Y]), np.where(PART == 0, -1, Y)),
        (np.where(PART == 0, np.nan, Y), np.where(PART == 0, -1, Y)),
        (np.where(PART == 0, -100, Y), np.where(PART == 0, -1, Y)),
    ],
)
def test_labels(save, labels, expected):
    dataset = own_data.load(save(y=labels, **MASKS))
    assert dataset.y.tolist() == expected.tolist()
    for split in (dataset.public_splits[0], dataset.proportional_split(0)):
        assert sorted(torch.cat(split).tolist()) == np.flatnonzero(expected >= 0).tolist()


TASKS = np.stack([Y > 0, Y < 2], 1).astype(float)


@pytest.mark.parametrize(
    "labels", [Y == 0, Y[:, None] == 0, TASKS, np.where(X[:, :2] > 0, np.nan, TASKS)]
)
def test_binary_and_multi_label_tasks_get_roc_auc(save, train, tmp_path, labels):
    result = train(save(y=labels, **MASKS), f"--plots {tmp_path}" * (labels.ndim == 1))
    assert (result["metric"], result["settings"]["split"]) == ("roc_auc", "public")
    assert result["test_mean"] > 85


def test_the_binary_score_is_the_share_of_pairs_in_order(save):
    path = save(y=Y == 0, **MASKS)
    settings = with_defaults(dataset=str(path), model="gcn", epochs=1)
    trainer = Trainer(own_data.load(path), settings, torch.device("cpu"))
    run, model = trainer.fit(0)
    chance, is_positive = trainer.predict(model).double().softmax(1)[200:, 1], Y[200:] == 0
    in_order = chance[is_positive, None] > chance[~is_positive]
    assert run.test == pytest.approx(100 * in_order.double().mean().item())


@pytest.mark.parametrize("sparse", [False, True])
def test_the_units_of_the_features_do_not_matter(save, sparse):
    path = save()
    dataset, settings = own_data.load(path), with_defaults(dataset=str(path), epochs=3)
    x = torch.cat([dataset.x, torch.zeros(N, 1)], 1)
    rescaled = x * 2.0 ** torch.arange(-15, 16) if sparse else x * 1000 + 2020
    losses = [
        Trainer(
            replace(dataset, x=one.to_sparse_coo() if sparse else one),
            replace(settings, split="random"),
            torch.device("cpu"),
        )
        .fit(0)[0]
        .valid_loss
        for one in (x, rescaled)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"x": None}, "", "but no node features (x). Save"),
        ({"y": None}, "", "but no labels (y). Save"),
        ({"x": X[1:], "y": Y[1:]}, "", "300 nodes, 299 rows of features and 299 labels"),
        ({"num_nodes": 301}, "", "301 nodes, 300 rows"),
        ({"x": np.where(X > 0, np.nan, X)}, "", "feature values are NaN"),
        ({"x": X.astype(str)}, "", "features must be numbers"),
        ({"y": Y.astype(object)}, "", "y must be a plain array"),
        ({"y": Y / 2}, "", "one is 0.5; there is no regression"),
        ({"y": np.stack([Y, Y], 1)}, "", "must be 0 or 1, but one is 2"),
        ({"y": np.where(Y == 0, -1, 1)}, "", "a negative label counts as none"),
        ({"train_mask": PART == 0}, "", "lacks val_mask and test_mask; or pass --split random"),
        (MASKS | {"val_mask": np.arange(5)}, "", "val_mask must hold true or false"),
        (MASKS | {"test_mask": PART != 1}, "", "node 0 is in two of"),
        (MASKS | {"val_mask": PART > 2}, "", "no labelled validation nodes"),
        (MASKS | {"y": (Y == 0) & (PART < 2)}, "", "which the test nodes of seed 0 lack"),
        ({}, "--split public", "has no train_mask"),
    ],
)
def test_what_is_missing_or_wrong_is_named(save, train, capsys, changes, flags, cause):
    assert train(save(**changes), flags) is None
    assert cause in capsys.readouterr().err


def test_what_was_read_is_said(save, train, capsys):
    train(save(y=Y - 1), "--epochs 1")
    assert "300 nodes, of which 200 have labels; 2 classes" in capsys.readouterr().err
    train(save(y=np.eye(3)[Y, :2]), "--epochs 1")
    assert "300 nodes, of which 300 have labels; 2 tasks" in capsys.readouterr().err


def test_the_result_does_not_replace_the_data(save, capsys):
    before = (path := save()).read_bytes()
    assert main(["train", "--dataset", str(path), "--json", str(path)]) == 1
    assert "would overwrite the data set" in capsys.readouterr().err
    assert path.read_bytes() == before


def test_an_edge_list_is_told_what_it_lacks(tmp_path, train, capsys):
    (tmp_path / "g.csv").write_text("0,1\n")
    assert train(tmp_path / "g.csv") is None
    assert "no node features (x) and no labels (y)" in capsys.readouterr().err


def test_a_misspelt_name_lists_the_data_sets(train, capsys):
    with pytest.raises(SystemExit):
        train("Corra")
    assert "expected one of Cora, CiteSeer" in capsys.readouterr().err
