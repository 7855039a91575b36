"""torch's private names stand in one module, and losing them does not stop graphfuse."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import graphfuse as gf


def test_no_other_module_names_one():
    private = re.compile(r"\b(?:torch|dist|forward_ad)(?:\.\w+)*(?:\._| import _)[A-Za-z]\w*")
    sources = [path for path in Path(gf.__file__).parent.rglob("*.py") if path.name != "compat.py"]
    assert private.search("torch.autograd._x")
    assert [found for path in sources for found in private.findall(path.read_text())] == []


@pytest.mark.slow
def test_without_any_of_them_it_imports_and_computes():
    script = """
        import operator, torch

        class Renamed:  # what `attrgetter` is to compat.py, in a torch without those names
            def __new__(cls, path):
                asked.append(path)
                return lambda module: getattr(module, "renamed_" + path)

        asked, real = [], operator.attrgetter
        torch.compiler.disable(lambda: None)  # its imports need the real one
        operator.attrgetter = Renamed
        import graphfuse as gf
        operator.attrgetter = real
        assert len(asked) > 8

        x, edges = torch.randn(5, 3), torch.tensor([[0, 1], [1, 2]])
        try:
            gf.resnorm(x)
        except RuntimeError as error:
            print(error)
        # This name alone has no stand-in.
        gf._core.compat.below_autograd = torch._C._AutoDispatchBelowAutograd
        outs = [lib.gcn_plus_resnorm(x.requires_grad_(), edges, K=2) for lib in (gf, gf.reference)]
        torch.testing.assert_close(*[(y, torch.autograd.grad(y, x, x.detach())) for y in outs])
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True)
    assert output.startswith("this needs torch._C._AutoDispatchBelowAutograd, which torch")
