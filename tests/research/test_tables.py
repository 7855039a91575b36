"""`graphfuse train --dataset EDGES --features FILE --labels FILE`"""

import json

import lookalikes
import numpy as np
import pandas as pd
import pytest
import torch

from graphfuse._tools.cli import main
from graphfuse._tools.train import own_data

N = 60
X, Y, PAIRS = lookalikes.communities(N, 3, 6)
X += np.float32(0.25)
PART = np.array(["train", "val", "test"])[np.arange(N) // 20]
IDS = {"numbers": 7 * np.arange(N), "names": np.array([f"n{i:02}" for i in range(N)])}


def tables(folder, ids, labels=None, **options):
    """Each in an order of its own."""
    frames = {
        "edges": pd.DataFrame({"source": ids[PAIRS[:, 0]], "target": ids[PAIRS[:, 1]]}),
        "features": pd.DataFrame(X, ids),
        "labels": pd.DataFrame(labels or {"label": np.array(["None", "b", "c"])[Y]}, ids),
    }
    for seed, (name, frame) in enumerate(frames.items()):
        shuffled = frame.sample(frac=1, random_state=seed)
        shuffled.to_csv(folder / f"{name}.csv", index=name != "edges", **options)
    return folder / "edges.csv", folder / "features.csv", folder / "labels.csv"


def load(edges, *others):
    return own_data.load(edges, tables=others)


@pytest.mark.parametrize("ids", IDS)
@pytest.mark.parametrize(
    "options",
    [{}, {"index_label": "id"}, {"header": False}, {"sep": ";", "decimal": ","}, {"sep": "\t"}],
    ids=str,
)
def test_tables_are_joined_on_their_ids(tmp_path, ids, options):
    np.savez(tmp_path / "g.npz", edge_index=PAIRS.T, x=X, y=Y)
    found, expected = (
        load(*tables(tmp_path, IDS[ids], **options)),
        own_data.load(tmp_path / "g.npz"),
    )
    for field in ("x", "y", "edge_index"):
        torch.testing.assert_close(getattr(found, field), getattr(expected, field))


@pytest.mark.parametrize(
    "split", [{"split": PART}, {f"{x}_mask": np.equal(PART, x) for x in ("train", "val", "test")}]
)
def test_the_command_takes_the_split_beside_the_labels(tmp_path, split):
    edges, features, labels = tables(tmp_path, IDS["names"], {"label": Y} | split)
    words = f"--dataset {edges} --features {features} --labels {labels} --json {tmp_path}/r.json"
    assert main(["train", "--epochs", "2", *words.split()]) == 0
    assert json.loads((tmp_path / "r.json").read_text())["settings"]["split"] == "public"
    assert load(edges, features, labels).public_splits[0].valid.tolist() == list(range(20, 40))


def small(tmp_path, edges="1,2\n2,3\n", features="1,.5\n2,.6\n3,.7\n4,.8\n", labels="1,a\n4,b\n"):
    for name, text in (("e", edges), ("x", features), ("y", labels)):
        (tmp_path / name).write_text(text)
    return load(*(tmp_path / name for name in "exy"))


def test_a_node_may_lack_edges_or_a_label(tmp_path):
    assert small(tmp_path).y.tolist() == [0, -1, -1, 1]
    assert small(tmp_path, labels="id,y\n1,5\n2,\n3,NA\n4,3\n").y.tolist() == [1, -1, -1, 0]
    assert small(tmp_path, labels="id,a,b\n1,1,1\n2,0,1\n3,0,0\n4,1,0\n").y.shape == (4, 2)


@pytest.mark.parametrize(
    "features",
    [
        ",id,f\n0,3,.7\n1,1,.5\n2,4,.8\n3,2,.6\n",  # pandas' row numbers
        '"id" "f"\n"1" 3 .7\n"2" 1 .5\n"3" 4 .8\n"4" 2 .6\n',  # R's
        "# id f\n1 .5\n2 .6\n3 .7\n4 .8\n",
        "id,set\n1,.5\n2,.6\n3,.7\n4,.8\n",  # words that could name a split
        "id,training\n1,.5\n2,.6\n3,.7\n4,.8\n",
        "id,y,f\n1,0,.5\n2,1,.6\n3,1,.7\n4,1,.8\n",  # the labels again
    ],
)
def test_only_features_become_features(tmp_path, features):
    found = small(tmp_path, features=features, labels="id,y\n1,0\n4,1\n")
    torch.testing.assert_close(found.x, torch.tensor([[0.5], [0.6], [0.7], [0.8]]))


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ('"id","y"\n1,"a"\n2,\n3,"NA"\n', [1, -1, 0, -1]),
        ('"id","y"\n1,"a"\n2,NA\n3,"b"\n', [0, -1, 1, -1]),
        ("id,y\n1,1\n2,?\n3,1.0\n4,0\n", [1, -1, 1, 0]),
        ("id,y\n1,Group #1\n2,Group #2\n# a remark\n3,+\n4,-\n", [2, 3, 0, 1]),
    ],
)
def test_text_is_a_class_unless_it_stands_for_none(tmp_path, labels, classes):
    assert small(tmp_path, labels=labels).y.tolist() == classes


def test_a_repeated_edge_adds_up_its_weights(tmp_path):
    assert small(tmp_path, edges="1,2,1\n1,2,1\n2,3,1\n").edge_weight.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"labels": "id,y\n1,a\n2,NA\n3,b\n"}, "NA may be a class or none"),
        ({"labels": "id,y,in_train\n1,0,1\n2,1,0\n"}, "in_train may be a split"),
        ({"labels": "id,y,split\n1,0,train\n2,1,test\n"}, "lacks val_mask; or pass --split"),
        ({"features": ",rank,f\n1,2,.5\n2,3,.6\n3,1,.7\n4,4,.8\n"}, "first column or rank"),
        ({"features": "id,f\n1,.5\n2,.6\n3,inf\n4,.8\n"}, "x: .* line 4 .* infinite"),
        ({"features": "id,f\n1,.5\n2,.6\n3,.7\n4,.8\nTotal,2.6\n"}, "but one is 'Total'"),
        ({"edges": "% bip unweighted\n1 1\n1 2\n"}, "either kind of node"),
        ({"edges": "1,9\n"}, "x: .* no row for the node 9"),
        ({"labels": "1,a\n9,b\n"}, "y: .* line 2 .* x has no row for that node"),
        ({"labels": "9,a\n1,b\n2,a\n"}, "y: .* line 1 .* x has no row for that node"),
        ({"labels": "1,a\n2,b\n1,b\n"}, "y: .* line 3 .* an earlier row has that id"),
        ({"labels": "1,a\n2,#N/A\n"}, "y: .* line 2 .* no label"),
        ({"labels": "id,y,split\n1,a,dev\n2,b,later\n"}, "line 3 .* must be train, val, test"),
        ({"labels": "id,name,y\n1,ann,0\n2,bob,1\n"}, "line 2 .* the label name must be a number"),
        (
            {"features": "id,age\n1,3\n2,\n3,5\n"},
            "x: .* line 3 .* the feature age must be a number",
        ),
        ({"features": "1\n2\n3\n"}, "with its id first"),
    ],
)
def test_tables_that_do_not_fit_name_the_cause(tmp_path, changes, cause):
    with pytest.raises(ValueError, match=cause):
        small(tmp_path, **changes)
