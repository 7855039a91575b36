"""`graphfuse train --dataset FILE`"""

import json
from dataclasses import replace

import lookalikes
import numpy as np
import pytest
import torch
from torch_geometric.data import Data

import graphfuse as gf
from graphfuse._tools.cli import main
from graphfuse._tools.cli.bench import read_graph
from graphfuse._tools.files.edges import Reading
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
    assert {*map(tuple, expected.edge_index.T.tolist())} == {*map(tuple, PAIRS.tolist())}
    tensors = {k: torch.from_numpy(v) for k, v in ({"x": X, "y": Y} | MASKS).items()}
    torch.save(data := Data(edge_index=torch.from_numpy(PAIRS.T), **tensors), tmp_path / "a.pt")
    data.x, data.y = data.x.to_sparse_csr(), data.y[:, None].float()
    torch.save(data, tmp_path / "b.pt")
    masks = {f"{name}s": mask[None] for name, mask in MASKS.items()}
    np.savez(tmp_path / "c.npz", edges=PAIRS, node_features=X, node_labels=Y, **masks)
    for name in ("a.pt", "b.pt", "c.npz"):
        actual = own_data.load(tmp_path / name, Reading(directed=True))
        for field in ("x", "edge_index", "y", "public_splits"):
            torch.testing.assert_close(getattr(actual, field), getattr(expected, field))


def test_edges_listed_once_are_mirrored_and_others_are_directed(tmp_path):
    np.savez(tmp_path / "g.npz", edges=[[0, 1], [2, 2], [1, 2]], edge_weight=[1, 3, 4])
    edges, weight, _ = read_graph(tmp_path / "g.npz")
    assert (edges.tolist(), weight.tolist()) == (
        [[0, 2, 1, 1, 2], [1, 2, 2, 0, 1]],
        [1, 3, 4, 1, 4],
    )
    np.savez(tmp_path / "g.npz", edges=[[0, 1], [1, 0], [1, 2]])
    assert read_graph(tmp_path / "g.npz")[0].tolist() == [[0, 1, 1], [1, 0, 2]]


def test_the_model_gets_the_files_weights_and_direction(save):
    path = save(edge_index=[[0, 0, 2, 0], [1, 0, 1, 1]], edge_weight=[1.0, 5, 3, 1])
    trainer = Trainer(own_data.load(path), with_defaults(dataset=str(path)), torch.device("cpu"))
    matrix = gf.spmm(
        trainer.dataset.edge_index, torch.eye(N), edge_weight=trainer.dataset.edge_weight
    )
    assert matrix[:3, :3].tolist() == [[5, 0, 0], [2, 0, 3], [0, 0, 0]]
    torch.testing.assert_close(
        gf.propagate(torch.eye(N), trainer.graph)[1, 2], torch.tensor(3 / 6**0.5)
    )
    both = own_data.load(path, Reading(directed=False), own_weights=False)
    assert (both.edge_index.tolist(), both.edge_weight) == ([[0, 1, 1, 2], [1, 0, 2, 1]], None)


@pytest.mark.parametrize("form", ["{}_idx", "idx_{}", "{}_indices"])
def test_a_split_given_as_ids(save, form):
    ids = {form.format(x.removesuffix("_mask")): np.flatnonzero(mask) for x, mask in MASKS.items()}
    found, expected = (own_data.load(save(**given)).public_splits for given in (ids, MASKS))
    torch.testing.assert_close(found, expected)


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
        (np.eye(3)[Y] * (PART[:, None] > 0), np.where(PART == 0, -1, Y)),
        (np.where(Y == 0, -1, 1), np.minimum(Y, 1)),
        (Y - 2, Y),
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
        ({"x": None}, "", "but no node features (x). Pass"),
        ({"y": None}, "", "but no labels (y). Pass"),
        ({"x": X[1:], "y": Y[1:]}, "", "300 nodes, 299 rows of features and 299 labels"),
        ({"num_nodes": 301}, "", "301 nodes, 300 rows"),
        ({"x": np.where(X > 0, np.nan, X)}, "", "feature values are NaN"),
        ({"x": X.astype(str)}, "", "features must be numbers"),
        ({"y": Y.astype(object)}, "", "y must be a plain array"),
        ({"y": Y / 2}, "", "one is 0.5; there is no regression"),
        ({"y": np.stack([Y, Y], 1)}, "", "must be 0 or 1, but one is 2"),
        ({"y": Y - 1}, "", "the label -1 may be a class"),
        (MASKS | {"y": np.where(X[:, 0] > 0, -1, Y)}, "", "the label -1 may be a class"),
        ({"edge_weight": -np.ones(len(PAIRS))}, "", "not negative; or pass --unweighted"),
        ({"edge_weight": np.arange(len(PAIRS))}, "--model gatv2", "pass --unweighted"),
        ({"split": PART}, "", "split may be a split"),
        ({f"{x}_idx": [N] for x in ("train", "val", "test")}, "", "must list nodes from 0 to 299"),
        ({}, "--header", "are for edge lists"),
        ({}, "--labels y.csv", "go together"),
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
    train(save(y=np.where(PART == 0, -1, Y)), "--epochs 1")
    said = capsys.readouterr().err
    assert "300 nodes, of which 200 have labels; 3 classes" in said
    assert "which are directed; --undirected" in said
    train(save(y=TASKS), "--epochs 1 --undirected")
    said = capsys.readouterr().err
    assert "300 nodes, of which 300 have labels; 2 tasks" in said
    assert "directed" not in said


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
