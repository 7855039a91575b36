"""Turn the benchmark's JSON into the tables and the chart of docs/performance.md.

python bench/report.py results/bench.json [more.json ...] [--docs docs]
"""

import argparse
import json
import re
from operator import truediv
from pathlib import Path
from statistics import median
from typing import NamedTuple

# The roles of graphfuse's rivals, which harness.py explains.
PEER, EDGE_INDEX, VARIANT = "peer", "edge_index", "variant"
YARDSTICK, CEILING = "yardstick", "ceiling"

_TOPICS = {
    "propagation": ("Propagation", "#2b6cb0"),
    "resnorm": ("ResNorm and dropout", "#2f855a"),
    "aggregation": ("Aggregation", "#b7791f"),
    "attention": ("Attention, by default 4 heads of 32", "#6b46c1"),
    "messages": ("Messages, D = 64", "#2c7a7b"),
    "layers": ("Layers where fusing gains least", "#4a5568"),
    "models": ("Models as people write them, a training step", "#b83280"),
    "epochs": ("Training epochs", "#c53030"),
}
_SMALL = ", a fresh graph of "
_ISAS = {"avx512": "AVX-512", "avx2": "AVX2", "baseline": "SSE2 or NEON"}


class Spread(NamedTuple):
    median: float
    least: float
    most: float

    @classmethod
    def of(cls, values):
        values = list(values)
        return cls(median(values), min(values), max(values))

    def __format__(self, spec):
        spec = spec or (".1f" if self.median >= 5 else ".2f")
        return "{:{spec}} ({:{spec}} to {:{spec}})".format(*self, spec=spec)


class Case:
    def __init__(self, title, facts, seconds):
        self.title, self.facts, self.seconds = title, facts, seconds
        self.topic = facts["topic"]
        peers = self.rivals(PEER, EDGE_INDEX)
        self.peer = min(peers, key=lambda rival: median(rival["seconds"]), default=None)

    def rivals(self, *roles):
        """Those that took turns."""
        return [r for r in self.facts.get("rivals", ()) if r["role"] in roles and r["seconds"]]

    def speed_up(self, rival):
        return Spread.of(map(truediv, rival["seconds"], self.seconds))

    def cost(self, rival):
        return Spread.of(map(truediv, self.seconds, rival["seconds"]))

    def with_variants(self):
        yield self
        for rival in self.rivals(VARIANT):
            yield Case(f"The same {rival['name']}", self.facts, rival["seconds"])


def load(paths):
    """The cases and the machine. A later file's case replaces an earlier one's."""
    cases = {}
    for path in paths:
        run = json.loads(path.read_text())
        for entry in run["benchmarks"]:
            if facts := entry["extra_info"]:  # which a case lacks if it failed its check
                seconds = [turn / facts.get("calls", 1) for turn in entry["stats"]["data"]]
                cases[entry["fullname"]] = Case(entry["group"], facts, seconds)
    return list(cases.values()), run["machine_info"]


def describe(machine):
    if machine["gpu"]:
        return f"{machine['gpu']}; torch {machine['torch']}"
    cpu = machine["cpu"]
    name = cpu.get("brand_raw", machine["machine"])
    if "family" in cpu and "model" in cpu:  # a virtual machine may hide the rest of the name
        name += f" (family {cpu['family']}, model {cpu['model']})"
    threads = f"{machine['threads']} threads"
    if machine["wait_policy"]:
        threads += f" (OMP_WAIT_POLICY={machine['wait_policy']})"
    return f"{name}, {_ISAS[machine['isa']]}, {threads}; torch {machine['torch']}"


def _ms(seconds):
    ms = median(seconds) * 1e3
    return f"{ms:,.0f}" if ms >= 99.5 else f"{ms:#.3g}"


def _mb(facts):
    return f"{max(facts['peak_bytes'], 0) / 1e6:,.0f}" if facts and facts["peak_bytes"] else ""


def _table(header, rows):
    """A name that ends in ">" is right-aligned. Empty columns are left out."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    lines = [[name.removesuffix(">") for name, *_ in columns]]
    lines.append(["--:" if name.endswith(">") else "---" for name, *_ in columns])
    lines += list(zip(*columns, strict=True))[1:]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if columns else ""


def _peers(cases):
    rows = []
    for case in (row for whole in cases if whole.peer for row in whole.with_variants()):
        weaker = [rival for rival in case.rivals(EDGE_INDEX) if rival is not case.peer]
        plain = "".join(f"{case.speed_up(rival)}" for rival in weaker)
        speed_up = f"{case.speed_up(case.peer)}"
        rows.append([case.title, _ms(case.seconds), case.peer["name"], speed_up, plain])
    return _table(["case", "ms>", "strongest peer", "speed-up>", "over PyG on edge_index>"], rows)


def _by_size(cases):
    """A row for each layer, whose cases' titles end in a size."""
    rows, sizes = {}, {}
    for case in cases:
        layer, _, size = case.title.partition(_SMALL)
        rows.setdefault(layer, {})[sizes.setdefault(size, size)] = f"{case.speed_up(case.peer)}"
    header = ["over PyG, on a fresh graph of", *(f"{size}>" for size in sizes)]
    return _table(header, [[name, *(row.get(x, "") for x in sizes)] for name, row in rows.items()])


def _yardsticks(cases):
    rows = [
        [case.title, _ms(case.seconds), rival["name"], f"{case.cost(rival)}"]
        for case in cases
        for rival in case.rivals(YARDSTICK)
    ]
    return _table(["case", "ms>", "yardstick, not a peer", "our time over its time>"], rows)


def _notes(cases):
    notes = {}
    for case in cases:
        for name, reason in case.facts.get("left_out", {}).items():
            notes.setdefault(f"{name} is left out ({reason}) of: ", []).append(case.title)
    return "\n".join(f"- {note}{'; '.join(titles)}." for note, titles in notes.items())


def _memory(cases):
    rows, notes = [], []
    for case in cases:
        if case.facts["peak_bytes"] is None:
            continue
        peer, plain = case.peer, next(iter(case.rivals(EDGE_INDEX)), None)
        rows.append(
            [case.title, _mb(case.facts), peer["name"] if peer else "", _mb(peer), _mb(plain)]
        )
        if held := case.facts.get("held_bytes_per_edge"):
            notes.append(f"A Graph holds {held:.1f} bytes an edge.")
    header = ["case", "peak MB>", "strongest peer", "its MB>", "MB of PyG on edge_index>"]
    return [_table(header, rows), *notes]


def _ceilings(cases):
    rates = [
        [case.title, f"{Spread.of(case.facts['moved_bytes'] / s / 1e9 for s in case.seconds):.0f}"]
        for case in cases
        if case.topic == "ceilings"
    ]
    shares = [
        [case.title, rival["name"], f"{case.speed_up(rival):.0%}"]
        for case in cases
        for rival in case.rivals(CEILING)
    ]
    return [_table(["ceiling", "GB/s>"], rates), _table(["case", "ceiling", "share>"], shares)]


def _kernels(case):
    """The eight that take longest, since a fresh graph's layout takes dozens of torch's."""
    kernels = sorted(case.facts["kernels"].items(), key=lambda item: -sum(item[1]))
    everything = [time for _, times in kernels for time in times]
    rows = [
        [name[:80], f"{len(times)}", f"{sum(times):,.0f}", f"{sum(times) / sum(everything):.0%}"]
        for name, times in [*kernels[:8], ("all kernels", everything)]
    ]
    return _table([case.title, "launches>", "microseconds>", "share>"], rows)


def tables(cases, machine):
    small = [case for case in cases if case.topic == "layers" and _SMALL in case.title]

    def of(topic):
        return [case for case in cases if case.topic == topic and case not in small]

    sections = {
        heading: [_peers(of(topic)), _yardsticks(of(topic)), _notes(of(topic))]
        for topic, (heading, _) in _TOPICS.items()
    }
    sections[_TOPICS["layers"][0]].insert(0, _by_size(small))
    sections["Memory"] = _memory(cases)
    sections["Ceilings"] = _ceilings(cases)
    sections["Call overhead"] = [_yardsticks(of("overhead"))]
    sections["Tuning"] = [_yardsticks(of("tuning"))]
    sections["Kernels"] = [_kernels(case) for case in of("kernels")]
    blocks = [f"{describe(machine)}. A ratio is a median of paired runs, with their range."]
    for heading, parts in sections.items():
        blocks += [f"### {heading}", *filter(None, parts)] if any(parts) else []
    return "\n\n".join(blocks)


def chart(cases, machine, path):
    """The cases that ask for it, and every loss of over a tenth."""
    from matplotlib.figure import Figure

    shown = [
        case
        for topic in _TOPICS
        for case in cases
        if case.topic == topic and case.peer
        if case.facts.get("charted") or case.speed_up(case.peer).median < 0.9
    ]
    figure = Figure(figsize=(10, 0.235 * len(shown) + 1.2), layout="constrained")
    axes = figure.subplots()
    for row, case in enumerate(shown):
        (middle, least, most), (heading, color) = case.speed_up(case.peer), _TOPICS[case.topic]
        is_first = row == 0 or shown[row - 1].topic != case.topic
        axes.barh(row, middle - 1, left=1, color=color, label=heading if is_first else None)
        axes.plot([least, most], [row, row], color="black", linewidth=1)
        text = f"{middle:.{1 if middle >= 1 else 2}f}x  {case.peer['name']}"
        axes.text(max(most, 1) * 1.03, row, text, size=8, va="center")
    spreads = [case.speed_up(case.peer) for case in shown]
    low = min([1, *(spread.least for spread in spreads)]) * 0.9
    high = max([2, *(spread.most for spread in spreads)])
    ticks = [tick for tick in (0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50) if low <= tick <= high]
    axes.set(xscale="log", xlim=(low, high * (high / low) ** 0.55), ylim=(len(shown) - 0.4, -0.6))
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(shown)), [case.title.replace("`", "") for case in shown])
    axes.minorticks_off()
    axes.axvline(1, color="0.3", linewidth=0.8)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    caption = "Speed-up over the strongest peer, forward and backward: median and range"
    axes.set_xlabel(f"{caption}\n{describe(machine)}", size=8)
    figure.legend(loc="outside upper center", ncols=4, fontsize=8, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("json", type=Path, nargs="+")
    parser.add_argument("--docs", type=Path, help="update performance.md and its chart there")
    args = parser.parse_args()
    cases, machine = load(args.json)
    text = tables(cases, machine)
    print(text)
    picture = args.docs / "img/speed.png" if args.docs else args.json[0].with_suffix(".png")
    chart(cases, machine, picture)
    if args.docs:
        page = args.docs / "performance.md"
        before, _, after = re.split(r"<!-- /?table -->", page.read_text())
        page.write_text(f"{before}<!-- table -->\n{text}\n<!-- /table -->{after}")


if __name__ == "__main__":
    main()
