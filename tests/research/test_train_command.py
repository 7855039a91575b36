import argparse
import importlib.util
import json
import statistics
from dataclasses import fields, replace
from pathlib import Path

import lookalikes
import matplotlib.image
import pytest
import torch

from graphfuse._tools.cli import main, train
from graphfuse._tools.train import plots
from graphfuse._tools.train.loop import Trainer
from graphfuse._tools.train.readers import load_dataset
from graphfuse._tools.train.settings import MODEL_OPTIONS, Settings, with_defaults

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    lookalikes.write_planetoid(folder)
    lookalikes.write_physics(folder)
    lookalikes.write_ogb(folder, "ogbn-arxiv")
    lookalikes.write_ogb(folder, "ogbn-proteins")
    return folder


@pytest.fixture
def command(root, tmp_path):
    def run(line, *more):
        parser, path = argparse.ArgumentParser(), tmp_path / "out" / "result.json"
        train.add_arguments(parser)
        words = ["--root", str(root), "--json", str(path), *line.split(), *map(str, more)]
        assert train.run(parser.parse_args(words)) == 0
        return json.loads(path.read_text())

    return run


def test_result_file(command, capsys):
    result = command("--dataset cora --norm resnorm --K 4 --runs 3 --seed 5 --epochs 5 --progress")
    scores = [run["test"] for run in result["runs"]]
    assert [run["seed"] for run in result["runs"]] == [5, 6, 7]
    assert result["test_mean"] == pytest.approx(statistics.mean(scores))
    assert result["test_std"] == pytest.approx(statistics.stdev(scores))
    assert set(result["settings"]) == {spec.name for spec in fields(Settings)}
    assert (result["settings"]["K"], result["settings"]["dataset"]) == (4, "Cora")
    assert (result["complete"], result["runs_requested"]) == (True, 3)
    output = capsys.readouterr()
    assert f"{result['test_mean']:.2f}" in output.out
    assert "0/5" in output.err

    again = command("--norm resnorm --K 4 --seed 6 --epochs 5")
    assert again["runs"][0]["valid_loss"] == result["runs"][1]["valid_loss"]


def test_the_flags_of_gatv2_change_the_run_and_are_recorded(command):
    flags = ("", "--heads 4", "--heads 4 --attention-dropout 0.5")
    results = [command(f"--model gatv2 --epochs 2 {more}") for more in flags]
    assert len({result["runs"][0]["valid_loss"] for result in results}) == 3
    assert results[2]["settings"].items() >= {"heads": 4, "attention_dropout": 0.5}.items()
    with pytest.raises(ValueError, match="heads would have no effect on model gcn"):
        command("--model gcn --heads 2")


def test_an_interrupted_result_file_says_so(root, tmp_path, monkeypatch, capsys):
    fit, path = Trainer.fit, tmp_path / "r.json"

    def interrupted(self, seed, **options):
        if seed == 3:
            raise KeyboardInterrupt
        return fit(self, seed, **options)

    monkeypatch.setattr(Trainer, "fit", interrupted)
    words = ["train", "--runs", "10", "--epochs", "1", "--root", str(root), "--json", str(path)]
    assert main(words) == 130
    said = capsys.readouterr().err
    assert said == f"graphfuse train: interrupted after 3 of 10 runs; {path} holds them\n"
    result = json.loads(path.read_text())
    assert (result["complete"], result["runs_requested"], len(result["runs"])) == (False, 10, 3)


@pytest.mark.parametrize(("teleport", "alpha"), [(0.2, 4), (0.8, 0.25)])
def test_teleport_and_alpha(command, teleport, alpha):
    settings = command(f"--model appnp --epochs 1 --teleport {teleport}")["settings"]
    assert settings["alpha"] == pytest.approx(alpha)
    with pytest.raises(ValueError, match=r"pass --teleport 0\.15"):
        command("--model appnp --alpha 0.15")


def test_a_model_that_outgrows_the_memory_is_refused(command):
    with pytest.raises(MemoryError, match="--hidden 65,536 with --layers 1,000 needs at least"):
        command("--model gcn --hidden 65536 --layers 1000")


@pytest.mark.parametrize("model", MODEL_OPTIONS)
def test_every_model_learns(command, model):
    line = f"--model {model} --norm resnorm --epochs 30 --hidden 16 --dropout 0.1 --lr 0.05"
    assert command(line)["test_mean"] > 80  # chance is 33


@pytest.mark.parametrize(
    ("dataset", "metric"),
    [("Physics", "accuracy"), ("ogbn-arxiv", "accuracy"), ("ogbn-proteins", "roc_auc")],
)
def test_other_data_sets(command, dataset, metric):
    result = command(f"--dataset {dataset} --epochs 2 --K 2")
    assert (result["metric"], result["runs"][0]["epochs"]) == (metric, 2)


@pytest.mark.parametrize("checkpoint", ["loss", "score"])
def test_checkpoint_is_restored_and_chosen_without_the_test_labels(root, checkpoint):
    dataset = load_dataset("Cora", root)
    settings = with_defaults(model="gcn", lr=0.3, patience=3, checkpoint=checkpoint)
    run, _ = Trainer(dataset, settings, CPU).fit(0)
    assert run.epochs == run.best_epoch + 3

    stopped, _ = Trainer(dataset, replace(settings, epochs=run.best_epoch), CPU).fit(0)
    assert (stopped.valid_loss, stopped.test) == (run.valid_loss, run.test)

    y, test = dataset.y.clone(), dataset.public_splits[0].test
    y[test] = (y[test] + 1) % 3
    blind, _ = Trainer(replace(dataset, y=y), settings, CPU).fit(0)
    assert (blind.best_epoch, blind.valid_loss) == (run.best_epoch, run.valid_loss)
    assert blind.test < run.test


@pytest.mark.parametrize("line", ["--norm resnorm", "--dataset ogbn-proteins --model sage"])
def test_plots_are_written(command, tmp_path, line):
    command(f"{line} --epochs 2 --hidden 8 --plots", tmp_path / "plots")
    pictures = {path.name: matplotlib.image.imread(path) for path in (tmp_path / "plots").iterdir()}
    assert set(pictures) == {"nstd.png", "tail_to_head.png", "smoothness.png"}
    assert all(picture.std() > 0.05 for picture in pictures.values())


def test_smoothness_plot_shows_plain_propagation_collapsing(root):
    dataset = load_dataset("Cora", root)
    figure = plots.smoothness(dataset.x.to_dense(), dataset.edge_index, 9.0, 0.0)
    plain, gcn_plus = (line.get_ydata() for line in figure.axes[0].lines)
    assert plain[0] == pytest.approx(gcn_plus[0])
    assert plain[-1] < gcn_plus[-1] / 100


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--runs 0", "--runs must be"),
        ("--teleport 1", "between 0 and 1"),
        ("--teleport 0.1 --alpha 9", "only one of them"),
        ("--teleport 0.1 --model gcn", "teleport would have no effect"),
        ("--lr nan", "lr must be finite"),
        ("--epochs 0", "epochs must be positive"),
        ("--dropout 1", "dropout must be in"),
        ("--repulsion 1.5", "repulsion"),
        ("--model gcn --K 4", "K would have no effect on model gcn"),
        ("--gamma 0.3", "gamma would have no effect"),
        ("--dataset Physics --split public", "no public split"),
        ("--device abacus", "cannot use --device abacus"),
        ("--json .", "needs a regular file"),
        ("--lr 1e30 --model gcn", "training diverged"),
    ],
)
def test_bad_flags(command, line, message):
    with pytest.raises(ValueError, match=message):
        command(line)


def test_missing_extra_is_named(command, monkeypatch):
    monkeypatch.setattr(train, "_EXTRA", ("no_such_package",))
    with pytest.raises(ImportError, match=r"no_such_package.*graphfuse\[train\]"):
        command("")


@pytest.fixture(scope="module")
def tables():
    path = Path(__file__).parents[2] / "bench" / "paper_tables.py"
    spec = importlib.util.spec_from_file_location("paper_tables", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_table_cells_line_up_with_the_papers(tables):
    paper = {(c.table, c.settings.dataset, c.row): c.paper for c in tables.all_cells()}
    assert len(paper) == 180 + 24 + 30 + 8 + 4
    assert paper["resnorm-2", "CiteSeer", "sage/8/pairnorm"] == "52.2"
    assert paper["resnorm-3", "CiteSeer", "appnp/16/resnorm"] == "74.3"
    assert paper["gcn-plus-2", "Cora", "gcn-plus/public"] == "85.6"
    assert paper["gcn-plus-3", "ogbn-proteins", "gcn-plus"] == "79.07"


@pytest.mark.parametrize(("layers", "searched"), [(3, 4), (5, 8), (64, 8)])
def test_the_defaults_follow_the_depth_and_flags_still_hold(layers, searched):
    def point(**given):
        settings = with_defaults(model="gcn", norm="resnorm", **given)
        return settings.dropout, settings.e, settings.gamma

    assert point(layers=layers) == point(layers=searched) != point(layers=searched // 2)
    assert point(layers=layers, e=0.25) == (point(layers=layers)[0], 0.25, point(layers=layers)[2])


def test_the_table_scripts_search_prunes_the_grid(tables, root, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "with_defaults", lambda **given: with_defaults(epochs=1, **given))
    words = f"--root {root} --results {tmp_path} --dataset Cora --runs 1 --search".split()
    assert tables.main([*words, "--row", "gcn/2/resnorm"]) == 0
    (log,) = tmp_path.glob("search-*")
    assert len(json.loads(log.read_text())["validation"]) == 24 + 8


def test_table_script_resumes(tables, root, tmp_path, monkeypatch, capsys):
    seeds, fit = [], Trainer.fit

    def counted(self, seed, **options):
        seeds.append(seed)
        return fit(self, seed, **options)

    monkeypatch.setattr(Trainer, "fit", counted)
    monkeypatch.setattr(tables, "with_defaults", lambda **given: with_defaults(epochs=2, **given))
    words = ["--root", str(root), "--results", str(tmp_path), "--dataset", "Cora"]
    for runs in ("1", "3", "3"):
        assert tables.main([*words, "--row", "mlp/random", "--runs", runs]) == 0
    assert seeds == [0, 1, 2]
    (path,) = tmp_path.iterdir()
    mean = json.loads(path.read_text())["test_mean"]
    assert f"| mlp/random | 59.8 | {mean:.1f} ±" in capsys.readouterr().out.splitlines()[-1]

    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    assert tables.main([*words, "--row", "mlp/random"]) == 1
    assert "format version 2" in capsys.readouterr().err
