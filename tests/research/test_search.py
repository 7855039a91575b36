"""`graphfuse train --search`"""

import json
from dataclasses import replace

import lookalikes
import numpy as np
import pytest

from graphfuse._tools.cli import main
from graphfuse._tools.train.loop import Diverged, Run, Trainer

X, Y, PAIRS = lookalikes.communities(90, 3, 30)
PART = np.arange(90) // 30


@pytest.fixture
def search(tmp_path):
    def run(flags="", y=Y):
        masks = {"train_mask": PART == 0, "val_mask": PART == 1, "test_mask": PART == 2}
        np.savez(tmp_path / "g.npz", edge_index=PAIRS.T, x=X, y=y, **masks)
        paths = {"dataset": "g.npz", "json": "result.json", "search": "trials"}
        words = [f"--{flag}={tmp_path / name}" for flag, name in paths.items()]
        status = main(["train", "--model=gcn", "--norm=resnorm", *words, *flags.split()])
        return json.loads((tmp_path / "result.json").read_text()) if status == 0 else status

    return run


@pytest.fixture
def scripted(monkeypatch):
    """Replaces training by a function of the point and the seed, and lists the runs."""

    def install(score):
        runs = []

        def fit(self, seed, split=None, progress=False):
            point = self.settings.dropout, self.settings.e, self.settings.gamma
            run = replace(Run(seed, 0.0, 0.0, 1.0, 1, 1, 0.0), valid=score(point, seed))
            runs.append((point, seed))
            return run, None

        monkeypatch.setattr(Trainer, "fit", fit)
        return runs

    return install


def chosen(result):
    return tuple(result["settings"][axis] for axis in ("dropout", "e", "gamma"))


def test_the_whole_grid_is_tried_and_one_lucky_seed_does_not_win(search, scripted, capsys):
    def score(point, seed):
        if point == (0.3, 0.1, 0.1):
            raise Diverged
        return {(0.5, 0.7, 0.1): 80.0, (0.7, 0.3, 0.3): 90.0 if seed == 1000 else 60.0}.get(
            point, 50
        )

    runs = scripted(score)
    assert chosen(search("--runs 2")) == (0.5, 0.7, 0.1)
    assert len({point for point, _ in runs}) == 47
    assert runs[-2:] == [((0.5, 0.7, 0.1), 0), ((0.5, 0.7, 0.1), 1)]
    assert "search 56/56" in capsys.readouterr().out
    search("--runs 5")
    assert "search 64/64" in capsys.readouterr().out


def test_a_flag_that_is_given_holds(search, scripted, capsys):
    runs = scripted(lambda point, seed: sum(point))
    assert chosen(search("--e 0.25 --dropout 0")) == (0, 0.25, 0.7)
    assert {point[:2] for point, _ in runs} == {(0, 0.25)}
    assert search("--norm none --dropout 0.5") == 1
    assert "nothing to choose beside --dropout 0.5" in capsys.readouterr().err


def test_a_search_for_runs_on_different_splits_is_refused(search, scripted, capsys):
    scripted(lambda point, seed: 50.0)
    for flags in ("--runs 2", "--split random", "--runs 2 --split random"):
        search(flags)
        assert ("search with --runs 1" in capsys.readouterr().err) == (flags.count("--") == 2)


def test_it_resumes_only_for_the_same_data_and_settings(search, scripted, capsys):
    def score(point, seed):
        if len(runs) == 10 and not resumed:
            raise KeyboardInterrupt
        return sum(point)

    runs, resumed = scripted(score), False
    assert search() == 130
    assert "the same command resumes" in capsys.readouterr().err
    resumed = True
    assert chosen(search()) == (0.7, 0.7, 0.7)
    assert len(runs) == len(set(runs)) == 56 + 1
    search("--hidden 8")
    search(y=np.roll(Y, 1))
    search("--undirected")
    assert len(runs) == 4 * 57


def test_the_test_labels_have_no_effect(search, tmp_path):
    flags = "--epochs 3 --gamma 0.5 --dropout 0.5"
    honest, blind = search(flags), search(flags, np.where(PART == 2, (Y + 1) % 3, Y))
    first, second = (json.loads(path.read_text()) for path in (tmp_path / "trials").iterdir())
    assert first == second
    assert len(set(first["validation"].values())) > 1
    assert chosen(honest) == chosen(blind)
    assert honest["test_mean"] != blind["test_mean"]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text[:-20], "truncated"),
        (lambda text: text.replace('version": 1', 'version": 2'), "format version 2"),
    ],
)
def test_a_log_that_cannot_be_read_is_named_and_kept(
    search, scripted, tmp_path, capsys, edit, cause
):
    scripted(lambda point, seed: 50.0)
    search()
    (path,) = (tmp_path / "trials").iterdir()
    path.write_text(text := edit(path.read_text()))
    assert search() == 1
    assert cause in capsys.readouterr().err
    assert path.read_text() == text
