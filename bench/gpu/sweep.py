"""Other values for the fields of `Tuning`, one field at a time, each in turns with the default."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from graphfuse_triton.core import runtime
from graphfuse_triton.core.config import Tuning

from .cases import ARXIV, CORA, FRESH, PROTEINS, PROTEINS_BFLOAT16, RESNORM, WEB, Case, Size
from .replay import replayed
from .timing import Results, Row, Run, checked, paired
from .workloads import Normalization, Propagation, problem_of

Change = dict[str, int | None]


def changes(default: Tuning) -> dict[Case, list[Change]]:
    """For each case. The first changes nothing, so its speed-up shows the noise."""
    cache = {
        "cache_bytes": [default.cache_bytes // 2, 0],
        "evict_streams": [False],
        "evict_ids": [True],
    }
    tile = {
        "neighbours": [8, 2],
        "slab_bytes": [256, 64],
        "gather_threads": [64, 256],
        "registers": [None],
    }
    # These act when a Graph is built, so each candidate builds its own.
    windows, unsorted = {"window": [512, 1 << 20]}, {"small_edges": [1 << 30]}
    values = {
        PROTEINS: cache | tile | windows | {"piece": [256, 2048]},
        ARXIV: cache | tile | windows | unsorted | {"piece": [32, 256]},
        PROTEINS_BFLOAT16: cache | tile,
        # Only here does a slab fit an H100's L2 but not half of it.
        WEB: cache | windows | unsorted,
        RESNORM: {
            "stats_elements": [8, 16, 64],
            "stream_threads": [128, 512],
            "stream_elements": [8, 32],
            "node_run": [512, 8192],
        },
        CORA: {"small_edges": [0], "uncut": [64], "neighbours": [8], "ways": [4]},
        FRESH: {"small_edges": [0], "piece": [512], "ways": [4]},
    }
    return {
        case: [{}, *({field: value} for field in fields for value in fields[field])]
        for case, fields in values.items()
    }


def _under(tuning: Tuning, problem: Propagation | Normalization) -> Run:
    with runtime.use_tuning(tuning):
        run = problem.ours()
        if isinstance(problem, Normalization):  # so short that the host could hide a change
            return replayed(run)

    def tuned() -> Results:
        with runtime.use_tuning(tuning):
            return run()

    return tuned


def rows(size: Size, scratch: Path) -> Iterator[Row]:
    # Four steps have a first, middle ones and a last, which is all that sixteen have.
    steps = {"K": 1, "small_K": 1} if size.toy else {"K": 4}
    size = size._replace(rounds=min(size.rounds, 5), burst_seconds=size.burst_seconds / 2, **steps)
    default = runtime.tuning_on(size.device)
    for case, alternatives in changes(default).items():
        problem = problem_of(case, size, scratch)
        base = checked(problem.answer, "default", partial(_under, default, problem))
        if base.run is None:
            yield base.row
        for change in alternatives:
            name = ", ".join(f"{field} = {value}" for field, value in change.items()) or "default"
            prepare = partial(_under, default._replace(**change), problem)
            candidate = checked(problem.answer, name, prepare)
            yield paired(candidate, base, size, "speed-up over default", lambda own, old: old / own)
