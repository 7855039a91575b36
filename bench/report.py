"""Turn the benchmark's JSON into the table and the chart of docs/performance.md.

python bench/report.py results/bench.json [more.json ...] [--docs docs]
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

OURS = "graphfuse"
# Shown, but no peers: they compute less, or are graphfuse too.
_YARDSTICKS = ("F.layer_norm", "gf.resnorm alone", "accelerate without dropout=True")
# Only where the best known peer was timed, and the ratio stands clear of the noise.
_CHARTED = re.compile(r"GCN\+, (?!Cora|a fresh)")
_VARIANTS = re.compile(r"forward only|weighted|shuffled|bfloat16|K = 4$(?<!256, K = 4)")


def load(paths):
    """{case: {contender: facts}} and the machine. A later file's case replaces an earlier one's."""
    cases = {}
    for path in paths:
        run, found = json.loads(path.read_text()), defaultdict(dict)
        for entry in run["benchmarks"]:
            facts = {**entry["extra_info"], "seconds": entry["stats"]["min"]}
            found[entry["group"]][facts["contender"]] = facts
        cases.update(found)
    return cases, run["machine_info"]


def fastest_peer(results):
    peers = {name: facts for name, facts in results.items() if name not in (OURS, *_YARDSTICKS)}
    return min(peers, key=lambda name: peers[name]["seconds"], default=None)


def _ms(facts):
    ms = facts["seconds"] * 1e3
    return f"{ms:,.0f}" if ms >= 100 else f"{ms:.3g}"


def _mb(facts):
    return f"{max(facts['peak_bytes'], 0) / 1e6:,.0f}"


def _rate(facts):
    return f"{facts['moved_bytes'] / facts['seconds'] / 1e9:.0f}" if "moved_bytes" in facts else ""


def table(cases, machine):
    device = machine["gpu"] or f"{machine['cpu']['brand_raw']}, {machine['threads']} threads"
    lines = [
        f"{device}; torch {machine['torch']}.",
        "",
        "| Case | ms | GB/s | Peak MB | Fastest peer: ms, peak MB | Speed-up | Over the others |",
        "|---|--:|--:|--:|---|--:|---|",
    ]
    notes = []
    for case, results in cases.items():
        ours = results.get(OURS) or next(iter(results.values()))
        if "units" in ours:
            notes.append(f"{case}: {ours['units']:.1f} times `x * 2`.")
            continue
        cells = [case, _ms(ours), _rate(ours), _mb(ours), "", "", ""]
        if OURS in results and (peer := fastest_peer(results)):
            ratios = {name: facts["seconds"] / ours["seconds"] for name, facts in results.items()}
            ratios |= {
                name: f["paired_ratio"] for name, f in results.items() if "paired_ratio" in f
            }
            others = [
                f"{name} {r:.{1 if r >= 1 else 2}f}"
                for name, r in ratios.items()
                if name not in (OURS, peer)
            ]
            cells[4] = f"{peer}: {_ms(results[peer])}, {_mb(results[peer])}"
            cells[5:] = f"{ratios[peer]:.2f}", "; ".join(others)
        lines.append(f"| {' | '.join(cells)} |")
        if "held_bytes" in ours:
            held, most = (ours[key] / ours["edges"] for key in ("held_bytes", "peak_bytes"))
            notes.append(
                f"The Graph holds {held:.1f} bytes an edge; building it peaks at {most:.1f}."
            )
    return "\n".join([*lines, "", *notes]).strip()


def chart(cases, path):
    from matplotlib.figure import Figure

    bars = {
        case: (results[peer]["seconds"] / results[OURS]["seconds"], peer)
        for case, results in cases.items()
        if _CHARTED.match(case)
        and not _VARIANTS.search(case)
        and OURS in results
        and (peer := fastest_peer(results))
    }
    figure = Figure(figsize=(10, 0.32 * len(bars) + 0.9), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(bars), [ratio for ratio, _ in bars.values()], color="#2b6cb0")
    axes.bar_label(drawn, [f"{r:.1f}x  {peer}" for r, peer in bars.values()], padding=4, size=8)
    axes.axvline(1, color="0.3", linewidth=0.8)
    axes.margins(x=0.35, y=0.01)
    axes.invert_yaxis()
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(
        "Speed-up over the best hand-written PyTorch loop, forward and backward", size=9
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("json", type=Path, nargs="+")
    parser.add_argument("--docs", type=Path, help="update performance.md and its chart there")
    args = parser.parse_args()
    cases, machine = load(args.json)
    text = table(cases, machine)
    print(text)
    chart(cases, args.docs / "img/speed.png" if args.docs else args.json[0].with_suffix(".png"))
    if args.docs:
        page = args.docs / "performance.md"
        before, _, after = re.split(r"<!-- /?table -->", page.read_text())
        page.write_text(f"{before}<!-- table -->\n{text}\n<!-- /table -->{after}")


if __name__ == "__main__":
    main()
