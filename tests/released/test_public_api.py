"""Nothing in public_api.txt may go or change. Names may be added, and so may optional parameters.

`python tests/released/test_public_api.py` prints the present list, to extend the file at a release.
"""

import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest

import graphfuse as gf

RELEASED = Path(__file__).with_name("public_api.txt").read_text().splitlines()
MODULES = ("", ".reference", ".pyg", ".distributed", ".metrics", ".models")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def describe(path, value):
    if inspect.ismodule(value) or not callable(value):
        yield path
    elif not inspect.isclass(value):
        yield f"{path}{signature(value)}"
    else:
        # A constructor inherited from PyG changes with PyG.
        inherited = getattr(value.__init__, "__module__", "").startswith("torch")
        yield path if inherited else f"{path}{signature(value)}"
        for name, member in vars(value).items():
            if not name.startswith("_"):
                yield from describe(f"{path}.{name}", member)


def public_surface():
    for suffix in MODULES:
        module = importlib.import_module(f"graphfuse{suffix}")
        for name in module.__all__:
            yield from describe(f"graphfuse{suffix}.{name}", getattr(module, name))


def parse(text):
    return signature(eval(f"lambda {text[1:-1]}: None"))


def extends(present, released):
    """Whether every call that fitted `released` means the same to `present`."""

    def positional(parameters):
        return [p.name for p in parameters if p.kind <= p.VAR_POSITIONAL]

    now, then = present.parameters.values(), released.parameters.values()
    kept = {str(p): p.kind for p in now if p.name in released.parameters}
    added = [p for p in now if p.name not in released.parameters]
    return (
        kept == {str(p): p.kind for p in then}
        and positional(now)[: len(positional(then))] == positional(then)
        and all(p.default is not p.empty or p.kind == p.VAR_KEYWORD for p in added)
    )


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line.partition("(")[0])
def test_a_released_name_keeps_its_signature(line):
    path = line.partition("(")[0]
    value = pkgutil.resolve_name(path)
    parent, _, name = path.rpartition(".")
    if inspect.ismodule(owner := pkgutil.resolve_name(parent)):
        assert name in owner.__all__
    if path != line:
        assert extends(signature(value), parse(line.removeprefix(path))), signature(value)
    elif inspect.isclass(owner):
        assert not inspect.isfunction(value), "an attribute has become a method"


@pytest.mark.parametrize(
    ("present", "allowed"),
    [
        ("(x, y=1, *, e=0.1)", True),
        ("(x, y=1, *, seed=None, e=0.1)", True),
        ("(x, y=1, z=2, *, e=0.1)", True),
        ("(x, z=2, y=1, *, e=0.1)", False),
        ("(x, y=1, *, e=0.1, seed)", False),
        ("(x, y=1, *, e=0.2)", False),
        ("(x, *, y=1, e=0.1)", False),
        ("(h, y=1, *, e=0.1)", False),
        ("(x, y=1)", False),
    ],
)
def test_what_counts_as_a_change(present, allowed):
    assert extends(parse(present), parse("(x, y=1, *, e=0.1)")) == allowed


def test_the_names_of_the_norms():
    released = "none resnorm nodenorm pairnorm graphnorm diffgroupnorm pairnorm-resnorm"
    assert set(released.split()) <= set(pkgutil.resolve_name("graphfuse.models.NORMS"))


@pytest.mark.parametrize("name", gf.reference.__all__)
def test_the_reference_has_the_same_signatures(name):
    assert signature(getattr(gf.reference, name)) == signature(getattr(gf, name))


if __name__ == "__main__":
    print(*sorted(public_surface()), sep="\n")
