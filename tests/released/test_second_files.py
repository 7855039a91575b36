"""What commit baf0a5f wrote still opens, and gives the results that it gave then."""

import json
import shutil
import urllib.request

import pytest
import second_cases as cases
import torch
from released_cases import check, restore_ogb_cache, unpickle
from second_cases import SECOND

from graphfuse._core.extensions import own_class
from graphfuse._tools.cli import main


@pytest.mark.parametrize("name", cases.GRAPHS)
def test_a_pickled_graph(name):
    check(cases.use_graph(unpickle(f"second/{name}")), name, SECOND)


@pytest.mark.parametrize("name", cases.MODULES)
def test_a_pickled_module(name):
    module, fresh = unpickle(f"second/modules/{name}.saved"), cases.MODULES[name]()
    assert list(map(own_class, module.modules())) == list(map(own_class, fresh.modules()))
    check(cases.use_module(name, module), name, SECOND)


@pytest.mark.parametrize("name", cases.MODULES)
def test_a_state_dict(name):
    module = cases.MODULES[name]().double()
    module.load_state_dict(unpickle("second/state_dicts.saved")[name])
    check(cases.use_module(name, module), name, SECOND)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 wrote these programs")
@pytest.mark.parametrize("name", cases.PROGRAMS)
def test_an_exported_program(name, request):
    if "_cpp" in name:
        request.getfixturevalue("cpp")
    check(cases.use_program(torch.export.load(SECOND / name).module()), name, SECOND)


def test_a_search_resumes_from_its_trials(tmp_path, monkeypatch, capsys):
    for name in ("matplotlib", "pandas"):
        pytest.importorskip(name)
    monkeypatch.delattr(urllib.request, "urlopen")
    restore_ogb_cache(tmp_path)
    trials = shutil.copytree(SECOND / "trials", tmp_path / "trials")
    assert main([*cases.SEARCH.split(), f"--root={tmp_path}", f"--search={trials}"]) == 0
    (stored,) = (SECOND / "trials").iterdir()
    scores = json.loads(stored.read_text())["validation"]
    assert capsys.readouterr().out.count("(stored)") == len(scores) > 0
    assert [path.read_text() for path in trials.iterdir()] == [stored.read_text()]
