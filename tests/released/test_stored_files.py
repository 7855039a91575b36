"""What commit 3de2e1c wrote still opens, and gives the results that it gave then."""

import io
import json
import pkgutil
import re
import runpy
import sys
import urllib.request
import zipfile
from dataclasses import asdict

import pytest
import released_cases as cases
import torch
from released_cases import FILES, check


@pytest.mark.parametrize("name", cases.GRAPHS)
def test_a_pickled_graph(name):
    graph, fresh = cases.unpickle(f"graphs/{name}"), cases.GRAPHS[name]()
    assert (graph.normalization, graph.self_loops) == (fresh.normalization, fresh.self_loops)
    check(cases.use_graph(graph), f"graphs/{name}")


@pytest.mark.parametrize("name", cases.MODULES)
def test_a_pickled_module(name):
    module, fresh = cases.unpickle(f"{name}.saved"), cases.MODULES[name]().double()
    assert [type(one) for one in module.modules()] == [type(one) for one in fresh.modules()]
    # A stored norm keeps its axis, where a new one has none until it is named.
    assert len({repr(one).replace(", node_dim=-2", "") for one in (module, fresh)}) == 1
    check(cases.use_module(module), name)


@pytest.mark.parametrize("name", cases.MODULES)
def test_a_state_dict(name):
    module = cases.MODULES[name]().double()
    module.load_state_dict(cases.unpickle("state_dicts.saved")[name])
    check(cases.use_module(module), name)


def test_pickled_sparse_features():
    check(cases.use_sparse_features(cases.unpickle("sparse_features.pkl")), "sparse_features")


def test_pickled_functions():
    functions = cases.unpickle("functions.pkl")
    check(cases.use_functions(functions), "functions")
    for path, function in functions.items():
        assert function is pkgutil.resolve_name(path)


@pytest.mark.filterwarnings("ignore:.*torch.jit.load")
@pytest.mark.parametrize("name", cases.PROGRAMS)
def test_a_saved_program(name, request):
    if name.endswith(".pt2") and torch.__version__ < "2.13":
        pytest.skip("needs torch 2.13, which wrote this exported program")
    if "_cpp" in name:
        request.getfixturevalue("cpp")
    check(cases.call(cases.load_program(name), *cases.PROGRAMS[name]()), f"programs/{name}")


def test_the_train_json_is_read():
    from graphfuse._tools.train.results import read_runs

    stored = json.loads((FILES / "train.json").read_text())["runs"]
    for run, values in zip(read_runs(FILES / "train.json"), stored, strict=True):
        assert asdict(run).items() >= values.items()


def test_training_from_the_ogb_cache_writes_the_same_json(tmp_path, monkeypatch):
    for name in ("matplotlib", "pandas"):
        pytest.importorskip(name)
    cases.restore_ogb_cache(tmp_path)
    paths = ["--root", str(tmp_path), "--json", str(tmp_path / "train.json")]
    monkeypatch.setattr(sys, "argv", ["graphfuse", *cases.TRAIN.split(), *paths])
    monkeypatch.delattr(urllib.request, "urlopen")
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module("graphfuse", run_name="__main__")

    now, then = (json.loads((where / "train.json").read_text()) for where in (tmp_path, FILES))
    assert now["environment"].keys() >= then.pop("environment").keys()
    assert now["settings"].items() >= then.pop("settings").items()
    for run, stored in zip(now["runs"], then.pop("runs"), strict=True):
        stored["seconds"] = run["seconds"]
        assert {key: run[key] for key in stored} == pytest.approx(stored, rel=1e-5)
    assert now.items() >= then.items()


def contents(data):
    yield data
    if zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in archive.namelist():
                yield from contents(archive.read(name))


def paths_in(data):
    absolute = rb"(?<![\w.])(?:/[A-Za-z][\w.-]{2,}){2,}|[A-Z]:\\+\w{3,}\\"
    return [path for part in contents(data) for path in re.findall(absolute, part)]


def test_no_stored_file_holds_a_path():
    found = {path.name: paths_in(path.read_bytes()) for path in FILES.rglob("*.*")}
    assert len(found) > len(cases.MODULES)
    assert {name: paths for name, paths in found.items() if paths} == {}


def test_a_path_in_a_compressed_member_is_found():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/trace.json", 'File "/home/someone/model.py", line 3')
    assert paths_in(file.getvalue()) == [b"/home/someone/model.py"]
