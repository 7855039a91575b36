"""Writes files/second/, as write_files.py does files/. Those committed come from commit baf0a5f."""

import pickle
import subprocess
import sys
import tempfile
from unittest.mock import patch

import second_cases as cases
import torch
from released_cases import EDGES, features, restore_ogb_cache, weights
from second_cases import SECOND
from write_files import export, store, write_expected

import graphfuse as gf


def build_module(name):
    cases.MODULES[name]()  # the first PyG layer of each class keeps PyG's source text
    if "without_pyg" not in name:
        return cases.MODULES[name]()
    with patch("importlib.util.find_spec", return_value=None):
        return cases.MODULES[name]()


def write_pickles():
    for name, build in cases.GRAPHS.items():
        yield name, cases.use_graph(store(f"second/{name}", build()))
    states = {}
    for name in cases.MODULES:
        module = build_module(name).double()
        for parameter in module.parameters():
            torch.nn.init.normal_(parameter)
        states[name] = pickle.loads(pickle.dumps(module.state_dict()))
        yield name, cases.use_module(name, store(f"second/modules/{name}.saved", module))
    store("second/state_dicts.saved", states)


def write_programs():
    for name, kind in cases.PROGRAMS.items():
        with gf.use_backend(name.removesuffix(".pt2").rpartition("_")[2]):
            module = kind()
            export(SECOND / name, module, (features(), EDGES, weights()), None)
            yield name, cases.use_program(module)


def write_trials():
    with tempfile.TemporaryDirectory() as root:
        restore_ogb_cache(root)
        paths = ["--root", root, "--search", SECOND / "trials"]
        subprocess.check_call([sys.executable, "-m", "graphfuse", *cases.SEARCH.split(), *paths])


if __name__ == "__main__":
    SECOND.mkdir()
    torch.manual_seed(0)
    write_expected(SECOND, [*write_pickles(), *write_programs()])
    write_trials()
