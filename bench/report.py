"""Write docs/performance.md and its plots from the benchmark's JSON. It needs no GPU."""

import argparse
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from string import Template
from typing import Any

from bench import plots
from bench.plots import Row

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
TIE = 1.01  # repeated runs differ by about this much
OWN_PEERS = {"two products"}  # cuquant itself, put together another way


def figure(microseconds: float) -> str:
    return f"{microseconds:.1f}" if microseconds < 100 else f"{microseconds:.0f}"


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines)
    )


def misses_target(row: Row) -> bool:
    return bool(row["target"]) and row["us"] > row["target"]


def peer_table(rows: list[Row]) -> str:
    """Each case beside its peers. The least time of a row is bold."""
    peers = list(dict.fromkeys(name for row in rows for name in row["peers"]))

    def line(row: Row) -> list[str]:
        times = [row["us"], *(row["peers"].get(name) for name in peers)]
        least = min(time for time in times if time)
        cells = [f"**{figure(t)}**" if t == least else figure(t) if t else "" for t in times]
        target = f"{row['target']:g}{' (missed)' * misses_target(row)}" if row["target"] else ""
        return [row["case"], *cells, figure(row["floor"]), target]

    return table(["Case", "cuquant", *peers, "Floor", "Target"], map(line, rows))


def floor_table(rows: list[Row]) -> str:
    """Cases that have no peer, two to a line."""
    cells = [[row["case"], figure(row["us"]), f"{row['floor'] / row['us']:.0%}"] for row in rows]
    half = (len(cells) + 1) // 2
    pairs = zip(cells[:half], [*cells[half:], [""] * 3], strict=False)
    return table(["Case", "µs", "Of copy speed"] * 2, (left + right for left, right in pairs))


def grid(rows: list[Row]) -> str:
    """Products by shape and M, each as our time over cuBLAS's."""
    lines: dict[str, dict[int, str]] = {}
    for row in rows:
        before, tokens, after = re.split(r" M=(\d+)", row["case"])
        times = " / ".join(map(figure, (row["us"], *row["peers"].values())))
        lines.setdefault(before.split()[-1] + after, {})[int(tokens)] = times
    columns = sorted({tokens for line in lines.values() for tokens in line})
    cells = ([name, *(line.get(tokens, "") for tokens in columns)] for name, line in lines.items())
    return table(["N x K", *(f"M = {tokens}" for tokens in columns)], cells)


def losses(rows: list[Row]) -> str:
    """For each peer, the cases that it wins. Cases that differ only in M share an entry."""
    won: dict[str, dict[str, list[str]]] = {}
    for row in rows:
        for name, time in row["peers"].items():
            if time * TIE < row["us"] and name not in OWN_PEERS:
                case = row["case"].removeprefix("sweep ")
                tokens = won.setdefault(name, {}).setdefault(re.sub(r" M=\d+", "", case), [])
                tokens += [m for m in re.findall(r" M=(\d+)", case) if m not in tokens]
    return "\n".join(
        f"- **{name}**: "
        + "; ".join(
            case + f" at M = {', '.join(sorted(ms, key=int))}" * bool(ms)
            for case, ms in cases.items()
        )
        for name, cases in won.items()
    )


def call_cost_table(costs: dict[str, dict[str, float]]) -> str:
    names = dict.fromkeys(name for times in costs.values() for name in times)
    lines = (
        [name, *(figure(t[name]) if name in t else "" for t in costs.values())] for name in names
    )
    return table(["Call", *(f"On {kind} arrays" for kind in costs)], lines)


def sections(report: dict[str, Any]) -> dict[str, str]:
    rows = report["rows"]

    def chosen(pattern: str) -> list[Row]:
        return [row for row in rows if re.match(pattern, row["case"])]

    products, memory_bound = chosen("matmul"), chosen("(?!matmul|moe|sweep)")
    layers = [row for row in chosen("sweep matmul") if plots.SWEPT_SHAPE not in row["case"]]
    return {
        "products": peer_table([row for row in products if row["target"]]),
        "variants": grid([row for row in products if not row["target"]]),
        "layers": grid(layers),
        "experts": peer_table(chosen("moe")),
        "compared": peer_table([row for row in memory_bound if row["peers"] or row["target"]]),
        "alone": floor_table([row for row in memory_bound if not (row["peers"] or row["target"])]),
        "losses": losses(rows),
        "calls": call_cost_table(report["call_cost"]),
        "first_calls": "; ".join(f"{when}, {what}" for when, what in report["first_call"].items()),
        "copy": f"{report['copy_gb_per_s']:.0f}",
        "versions": ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("json", type=Path, nargs="?", default=HERE / "h100.json")
    report = json.loads(parser.parse_args().json.read_text())
    page = Template((HERE / "performance.md.in").read_text()).substitute(report | sections(report))
    (DOCS / "performance.md").write_text(page)
    plots.draw_all(report["rows"], DOCS / "plots")


if __name__ == "__main__":
    main()
