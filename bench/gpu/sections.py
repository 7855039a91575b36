"""The timed sections of the report. Each runs in its own process and prints a JSON line a row.

python -m gpu.sections SECTION SCRATCH [--toy]
"""

import argparse
import json
import platform
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn.functional import layer_norm

import graphfuse as gf
from graphfuse_triton.core import runtime

from . import workloads as w
from .workloads import Run, Size

Row = dict[str, Any]

# Graph, dtype, and the speed-up over the float32 cuSPARSE loop that is aimed for on an H100.
PROPAGATIONS = [
    ("proteins-like", torch.float32, 2.0),
    ("proteins-like", torch.bfloat16, 3.5),
    ("arxiv-like", torch.float32, 1.8),
]
RESNORM_PASSES = 8  # over the matrix, forward and backward; a copy makes two

# Each changes one field of the default `Tuning`.
GATHER_ALTERNATIVES = [
    {},
    {"slab_bytes": 256},
    {"cache_bytes": 0},
    {"neighbours": 8},
    {"neighbours": 2},
    {"registers": None},
    {"piece": 512},
    {"piece": 2048},
    {"gather_threads": 64},
    {"gather_threads": 256},
    {"slab_bytes": 64},
    {"evict_streams": False},
    {"evict_ids": True},
]
STREAM_ALTERNATIVES = [
    {},
    {"stream_threads": 32},
    {"stream_threads": 128},
    {"stream_threads": 512},
    {"stream_elements": 8},
    {"stream_elements": 32},
]


def measure(
    case: str,
    name: str,
    prepare: Callable[[], Run],
    size: Size,
    expected: tuple[Tensor, ...] | None = None,
) -> Row:
    """Check a candidate and time it. One that fails or is wrong gets a row without a time."""
    row: Row = {"case": case, "candidate": name}
    try:
        run = prepare()
        results = run()
        if expected is not None:
            row["error"] = w.relative_error(results, expected)
            if not row["error"] <= w.TOLERANCE[results[0].dtype]:
                return row | {"problem": "wrong result"}
        return row | {"ms": w.milliseconds(run, size)}
    except Exception as error:  # such as a peer that is absent or out of memory
        return row | {"problem": f"{type(error).__name__}: {error}"[:300]}


def ratio(numerator: Row, denominator: Row, factor: float = 1.0) -> float | None:
    if "ms" in numerator and "ms" in denominator:
        return factor * numerator["ms"] / denominator["ms"]
    return None


class Propagation:
    """GCN+ on one graph, with its float64 result on a few columns, which are independent."""

    def __init__(self, name: str, dtype: torch.dtype, size: Size, scratch: Path) -> None:
        self.case = f"GCN+, {name}, D = {size.width}, K = {size.K}, {str(dtype)[6:]}"
        self.size, self.edges = size, w.load_edges(name, size, scratch)
        self.num_nodes = int(self.edges.max()) + 1
        self.h, self.grad = (size.features(self.num_nodes, dtype) for _ in range(2))
        narrow = (x[:, :4].double().contiguous() for x in (self.h, self.grad))
        matrix = w.normalized_csr(self.edges, self.num_nodes, torch.float64)
        self.expected = w.sparse_loop(matrix, *narrow, size.K)()

    def ours(self, name: str) -> Row:
        def prepare() -> Run:
            function = partial(gf.gcn_plus, graph=gf.Graph(self.edges), K=self.size.K)
            return w.forward_and_backward(partial(function, alpha=w.ALPHA), self.h, self.grad)

        return measure(self.case, name, prepare, self.size, self.expected)

    def peer(self, name: str, build: Callable[..., Run]) -> Row:
        def prepare() -> Run:
            matrix = w.normalized_csr(self.edges, self.num_nodes, torch.float32)
            return build(matrix, self.h.float(), self.grad.float(), self.size.K)

        return measure(self.case, name, prepare, self.size, self.expected)


class Normalization:
    """ResNorm on one matrix, with its float64 result."""

    def __init__(self, size: Size) -> None:
        self.case, self.size = f"ResNorm, {size.rows:,} x {size.width}, float32", size
        self.x, self.grad = size.features(size.rows), size.features(size.rows)
        self.x[0] *= 2  # the gradient jumps where the largest NStd changes hands
        exact = w.forward_and_backward(gf.reference.resnorm, self.x.double(), self.grad.double())
        self.expected = exact()

    def measure(
        self, name: str, function: Callable[[Tensor], Tensor], *, replay: bool = False
    ) -> Row:
        run = w.forward_and_backward(function, self.x, self.grad)
        prepare = partial(w.replayed, run) if replay else lambda: run
        return measure(self.case, name, prepare, self.size, self.expected)


def plain_resnorm(x: Tensor) -> Tensor:
    """What one would write for `torch.compile`: the defaults of `gf.resnorm`, without checks."""
    variance, mean = torch.var_mean(x, 1, correction=0, keepdim=True)
    nstd = (variance + 1e-5).sqrt()
    return (x - (1 - nstd / nstd.amax()) * mean) * (nstd.mean() ** 0.5 / nstd**0.6)


def machine(size: Size, scratch: Path) -> Iterator[Row]:
    yield {
        "device": torch.cuda.get_device_name() if size.device == "cuda" else "interpreter",
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "graphfuse": gf.__version__,
        "tuning": repr(runtime.tuning_on(torch.device(size.device))),
    }


def resnorm(size: Size, scratch: Path) -> Iterator[Row]:
    problem = Normalization(size)
    x, out = problem.x, torch.empty_like(problem.x)
    copy = measure(problem.case, "one copy", lambda: lambda: (out.copy_(x),), size)
    yield copy | ({"GB/s": 2 * x.nbytes / copy["ms"] / 1e6} if "ms" in copy else {})

    def rated(row: Row) -> Row:
        return row | {"share of copy bandwidth": ratio(copy, row, RESNORM_PASSES / 2)}

    yield rated(problem.measure("graphfuse", gf.resnorm)) | {"target": 0.8}
    if size.device == "cuda":
        yield rated(problem.measure("graphfuse, CUDA graph", gf.resnorm, replay=True))
    yield rated(problem.measure("eager PyTorch", plain_resnorm))
    run = w.forward_and_backward(partial(layer_norm, normalized_shape=x.shape[1:]), x, problem.grad)
    yield rated(measure(problem.case, "layer_norm, a simpler function", lambda: run, size))
    compiler = "inductor" if size.device == "cuda" else "aot_eager"
    yield rated(problem.measure("torch.compile", torch.compile(plain_resnorm, backend=compiler)))


def propagation(size: Size, scratch: Path) -> Iterator[Row]:
    for name, dtype, target in PROPAGATIONS:
        problem = Propagation(name, dtype, size, scratch)
        yield (loop := problem.peer("cuSPARSE loop, float32", w.sparse_loop))
        ours = problem.ours("graphfuse")
        yield ours | {"speed-up": ratio(loop, ours), "target": target}
    yield problem.peer("PyG's APPNP on CSR", w.pyg_appnp)


def sweep(size: Size, scratch: Path) -> Iterator[Row]:
    size, default = (
        size._replace(seconds=size.seconds / 2),
        runtime.tuning_on(torch.device(size.device)),
    )
    norm = Normalization(size)
    for change in STREAM_ALTERNATIVES:
        with runtime.use_tuning(default._replace(**change)):
            replay = size.device == "cuda"
            yield norm.measure(str(change or "default"), gf.resnorm, replay=replay)
    problems = [Propagation(name, dtype, size, scratch) for name, dtype, _ in PROPAGATIONS]
    for change in GATHER_ALTERNATIVES:
        with runtime.use_tuning(default._replace(**change)):
            yield from (problem.ours(str(change or "default")) for problem in problems)


SECTIONS = {section.__name__: section for section in (machine, resnorm, propagation, sweep)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--toy", action="store_true")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with gf.use_backend("triton"):
        for row in SECTIONS[arguments.section](
            w.TOY if arguments.toy else w.FULL, arguments.scratch
        ):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
