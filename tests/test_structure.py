"""The package's floors, as docs/architecture.md draws them."""

import ast
import graphlib
from pathlib import Path

import pytest

import graphfuse as gf

PACKAGE = Path(gf.__file__).parent
FLOORS = {"_core": 0, "_graph": 1, "_ops": 2, "_tools": 4, "__main__": 4}  # all else is on 3
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
}


def imported_by(module):
    """The package's own modules that `module` imports, in its functions too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            candidates = [[alias.name] for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            home = module.split(".")[: -node.level] if node.level else []
            base = ".".join([*home, node.module] if node.module else home)
            candidates = [[f"{base}.{alias.name}", base] for alias in node.names]
        else:
            continue
        for names in candidates:
            files = (file for name in names for file in (name, f"{name}.__init__"))
            yield from [file for file in files if file in MODULES][:1]


IMPORTS = {module: set(imported_by(module)) for module in MODULES}


def floor(module):
    return FLOORS.get(module.split(".")[1], 3)


def test_there_is_no_import_circle():
    assert "graphfuse._ops.base" in IMPORTS["graphfuse._ops.spmm.op"]
    graphlib.TopologicalSorter(IMPORTS).prepare()


@pytest.mark.parametrize("name", ["_core", "_graph", "_ops", "pyg", "distributed", "models"])
def test_no_floor_imports_a_higher_one(name):
    modules = [module for module in MODULES if module.startswith(f"graphfuse.{name}.")]
    assert modules
    assert [(a, b) for a in modules for b in IMPORTS[a] if floor(b) > floor(a)] == []


def test_the_tools_import_only_public_modules():
    used = {b for a in MODULES if floor(a) == 4 for b in IMPORTS[a] if floor(b) < 4}
    assert "graphfuse.__init__" in used
    assert {module for module in used if "._" in module.removesuffix(".__init__")} == set()


def test_nothing_looks_at_the_call_stack():
    words = ("_getframe", "currentframe", "inspect.stack", "extract_stack", "walk_stack")
    assert [path for path in MODULES.values() if any(w in path.read_text() for w in words)] == []
