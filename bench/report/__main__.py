"""Write docs/performance.md and its plots from the benchmark's JSON. It needs no GPU."""

import argparse
import json
import re
import statistics
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from string import Template
from typing import Any

from bench.peers import SORTING
from bench.report import models, plots, speed_plot
from bench.report.plots import Row
from bench.report.tables import figure, table
from cuquant.cuda.runtime.sources import digest

HERE = Path(__file__).parent
RESULTS = HERE.parent / "results"
DOCS = HERE.parents[1] / "docs"
CARDS_DIFFER = 1.03
# The words in a variant's name, and those in the name of its like.
VARIANTS = {
    "float16, over bfloat16": (" float16", ""),
    "`transpose=True` from 256 tokens, over the forward GEMM": (" transposed", ""),
    "int4 with `block=32`, over 128": ("int4 by 32", "int4"),
    "mxfp8, over fp8 by rows": ("mxfp8", "fp8 rows"),
    "fp8 with one scale, over fp8 by rows": ("fp8 tensor", "fp8 rows"),
}
TOKENS = r" [MT]=(\d+)"
STEPS, ATTENTION = r"\w+_norm|rope|route|embedding", "attention|append_kv"


def peer_table(rows: list[Row]) -> str:
    """Each case beside its peers. The least time of a row is bold."""
    peers = list(dict.fromkeys(name for row in rows for name in row["peers"]))

    def line(row: Row) -> list[str]:
        times = [row["us"], *(row["peers"].get(name) for name in peers)]
        least = min(time for time in times if time)
        cells = [f"**{figure(t)}**" if t == least else figure(t) if t else "" for t in times]
        return [row["case"], *cells, figure(row["floor"])]

    return table(["Case", "cuquant", *peers, "Floor"], map(line, rows))


def family_of(case: str) -> str:
    op = case.removeprefix("sweep ").split()[0]
    return f"activations{', backward' * op.endswith('backward')}" if "lu" in op else op


def spread(rows: list[Row]) -> str:
    """For each family of ops, how near its cases come to copy speed. The JSON has each of them."""
    by_op: dict[str, list[Row]] = {}
    for row in rows:
        by_op.setdefault(family_of(row["case"]), []).append(row)

    def line(op: str, own: list[Row]) -> list[str]:
        shares = {row["case"]: row["floor"] / row["us"] for row in own}
        worst, median = min(shares, key=shares.__getitem__), statistics.median(shares.values())
        return [op, str(len(own)), f"{median:.0%}", f"{shares[worst]:.0%}", worst]

    lines = (line(*each) for each in by_op.items())
    return table(["Op", "Cases", "Median", "Worst", "The worst case"], lines)


def best_peer(row: Row) -> tuple[str, float] | None:
    """A peer's settings follow a comma in its name, and the best of them stands for it."""
    if not row["peers"]:
        return None
    name, time = min(row["peers"].items(), key=lambda peer: peer[1])
    return name.partition(",")[0], time


def by_tokens(rows: Iterable[Row]) -> dict[str, dict[int, Row]]:
    """Cases that differ only in their count of tokens, under the rest of their name."""
    lines: dict[str, dict[int, Row]] = {}
    for row in rows:
        before, tokens, after = re.split(TOKENS, row["case"])
        lines.setdefault(before + after, {})[int(tokens)] = row
    return lines


def beside_peer(row: Row | None) -> str:
    if row is None:
        return ""
    peer = best_peer(row)
    return figure(row["us"]) + (f" / {figure(peer[1])}" if peer else "")


def best_peer_table(rows: list[Row]) -> str:
    lines = (
        [row["case"], beside_peer(row), figure(row["floor"]), (best_peer(row) or [""])[0]]
        for row in rows
    )
    return table(["Case", "cuquant / the best peer", "Floor", "That peer"], lines)


def by_cache_format(rows: list[Row]) -> str:
    lines: dict[str, dict[str, Row]] = {}
    for row in rows:
        op, format, shape = row["case"].split(" ", 2)
        lines.setdefault(shape if op == "attention" else f"`{op}`, {shape}", {})[format] = row
    formats = list(next(iter(lines.values()), ()))
    body = ([name, *(beside_peer(line.get(f)) for f in formats)] for name, line in lines.items())
    return table(["Case", *formats], body)


def grid(rows: list[Row]) -> str:
    """GEMMs by their count of tokens, each as our time and then the best peer's."""
    lines = by_tokens(rows)
    columns = sorted({tokens for line in lines.values() for tokens in line})

    def cells(name: str, line: dict[int, Row]) -> list[str]:
        peers = dict.fromkeys(peer[0] for peer in map(best_peer, line.values()) if peer)
        case = re.sub(
            r"^(sweep |invariant |spaced |portable |gated |GGUF )?(linear|moe_linear|moe) ",
            "",
            name,
        )
        return [case, *(beside_peer(line.get(tokens)) for tokens in columns), ", ".join(peers)]

    header = ["Case", *(f"{tokens} token{'s' * (tokens > 1)}" for tokens in columns), "Best peers"]
    body = [cells(*each) for each in lines.items()]
    end = None if any(line[-1] for line in body) else -1
    return table(header[:end], (line[:end] for line in body))


def variants(rows: list[Row]) -> str:
    """Each kind of GEMM that has no table, over the time of its like that has."""
    times = {row["case"]: row["us"] for row in rows}
    lines = []
    for label, (words, like) in VARIANTS.items():
        ratios = {
            case: time / times[case.replace(words, like)]
            for case, time in times.items()
            if case.startswith("linear") and words in case and case.replace(words, like) in times
        }
        if ratios:
            worst = max(ratios, key=ratios.__getitem__)
            median = statistics.median(ratios.values())
            lines.append([label, f"{median:.2f}", f"{ratios[worst]:.2f}", worst])
    return table(["Variant", "Median", "Worst", "The worst case"], lines)


def missed(rows: list[Row]) -> str:
    cells = (
        [row["case"], figure(row["us"]), f"{row['target']:g}"]
        for row in rows
        if row["target"] and row["us"] > CARDS_DIFFER * row["target"]
    )
    return table(["Case", "µs", "Target"], cells, if_empty="None.")


def call_cost_table(costs: dict[str, dict[str, float]]) -> str:
    names = dict.fromkeys(name for times in costs.values() for name in times)
    lines = (
        [name, *(figure(t[name]) if name in t else "" for t in costs.values())] for name in names
    )
    return table(["Call", *(f"On {kind} arrays" for kind in costs)], lines)


def origin(report: dict[str, Any]) -> str:
    text = (
        f"one {report['gpu']} at commit `{report['commit']}` (kernel digest `{report['kernels']}`)"
    )
    return text + ", since when the kernels have changed" * (report["kernels"] != digest())


def chosen(report: dict[str, Any], pattern: str, with_target: bool = False) -> list[Row]:
    matching = [row for row in report["rows"] if re.match(pattern, row["case"])]
    return [row for row in matching if row["target"] or not with_target]


def with_sorts(rows: list[Row], sorts: bool) -> list[Row]:
    """With only the peers whose times include sorting the tokens, or only the others."""

    def peers(row: Row) -> dict[str, float]:
        return {name: us for name, us in row["peers"].items() if name.startswith(SORTING) == sorts}

    return [row | {"peers": peers(row)} for row in rows]


def sections(report: dict[str, Any]) -> dict[str, str]:
    memory_bound = chosen(
        report, f"(?!linear|invariant|spaced|moe|sweep|training|GGUF|gated|{STEPS}|{ATTENTION})"
    )
    experts = chosen(report, "moe_linear", with_target=True)
    return {
        "origin": origin(report),
        "versions": ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        "products": grid(chosen(report, "linear (?!.* x |bfloat16)", with_target=True)),
        "variants": variants(report["rows"]),
        "spaced": grid(chosen(report, "spaced")),
        "pairs": grid(chosen(report, "linear .* x ")),
        "training": peer_table(chosen(report, "training")),
        "invariant": grid(chosen(report, "invariant")),
        "experts": grid(with_sorts(experts, True)),
        "unsorted": grid([row for row in with_sorts(experts, False) if row["peers"]]),
        "skewed": grid(with_sorts(chosen(report, "moe_linear.* skewed"), True)),
        "expert_layers": grid(chosen(report, "moe ")),
        "missed": missed(report["rows"]),
        "calls": call_cost_table(report["call_cost"]),
        "first_calls": "; ".join(f"{when}, {what}" for when, what in report["first_call"].items()),
        "stalls": ", ".join(f"{name} {time:.1f} s" for name, time in report["stalls"].items()),
        "copy": f"{report['copy_gb_per_s']:.0f}",
        "layers": grid(chosen(report, f"sweep linear (?!.*{plots.SWEPT_SHAPE})")),
        "compared": peer_table([row for row in memory_bound if row["peers"]]),
        "spread": spread(memory_bound),
        "norms": best_peer_table(chosen(report, STEPS)),
        "plain": grid(chosen(report, "linear bfloat16")),
        "gated": grid(chosen(report, "gated")),
        "gguf": grid(chosen(report, "GGUF")),
        "attention": by_cache_format(chosen(report, ATTENTION)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    add = partial(parser.add_argument, type=Path)
    add("json", nargs="?", default=RESULTS / "h100.json", help="a run of python -m bench")
    add("--portable", default=RESULTS / "h200-portable.json", help="the same with --portable")
    add("--models", default=RESULTS / "h200-models.json", help="a run of python -m bench.models")
    add("--jobs", default=RESULTS / "h100-models.json", help="one for loading")
    add("--tuning", default=RESULTS / "h100-fine-tuning.json", help="a run of bench.fine_tuning")
    add("--vllm", default=RESULTS / "h200-vllm.json", help="a run of python -m bench.serving")
    runs = {name: json.loads(path.read_bytes()) for name, path in vars(parser.parse_args()).items()}
    report = runs["json"]
    fields = sections(report)
    fields |= models.sections(runs["models"], runs["jobs"], runs["vllm"], runs["tuning"])
    fields["portable"] = grid(runs["portable"]["rows"])
    template = Template((HERE / "performance.md.in").read_text())
    (DOCS / "performance.md").write_text(template.substitute(fields))
    plots.draw_all(report["rows"], DOCS / "plots")
    speed_plot.draw(runs["models"], runs["vllm"], DOCS / "plots" / "models.png")


if __name__ == "__main__":
    main()
