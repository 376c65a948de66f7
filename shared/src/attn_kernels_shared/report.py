"""Make a README's tables and plot from a benchmark's JSON."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]
"""One measurement: a "case", an "implementation", and a figure under each other column name."""


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")
    return str(value)


def markdown_table(rows: list[Row]) -> str:
    """Lay out rows, naming each case once."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns)]
    previous = None
    for row in rows:
        shown = {**row, "case": ""} if row["case"] == previous else row
        lines.append([_cell(shown.get(column, "")) for column in columns])
        previous = row["case"]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _side_by_side(rows: list[Row]) -> list[Row]:
    """Give each implementation a column, for a sweep whose rows hold one figure each."""
    merged: dict[str, Row] = {}
    for row in rows:
        case, name, figure = row.values()
        merged.setdefault(case, {"case": case})[name] = figure
    return list(merged.values())


def fill_readme(text: str, results: dict[str, Any], sweeps: Sequence[str] = ()) -> str:
    """Rewrite what stands between `<!-- NAME -->` and `<!-- /NAME -->`, for each suite's name."""
    blocks = {
        name: markdown_table(_side_by_side(rows) if name in sweeps else rows)
        for name, rows in results["suites"].items()
    }
    versions = (v if k == "gpu" else f"{k} {v}" for k, v in results["environment"].items())
    blocks["environment"] = f"Measured on {', '.join(versions)}."
    for name, block in blocks.items():
        span = re.search(f"<!-- {name} -->\n(.*?)<!-- /{name} -->", text, re.DOTALL)
        if span is None:
            raise ValueError(f"the README needs the lines <!-- {name} --> and <!-- /{name} -->")
        text = f"{text[: span.start(1)]}{block}\n{text[span.end(1) :]}"
    return text


def plot(rows: list[Row], column: str, title: str, path: Path) -> None:
    """Draw one group of bars per case, on a logarithmic axis if they span a wide range."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if column in row]
    cases = list(dict.fromkeys(row["case"] for row in rows))
    names = list(dict.fromkeys(row["implementation"] for row in rows))
    figure = Figure(figsize=(8, 1.2 + 0.22 * len(cases) * len(names)), layout="constrained")
    axes, height = figure.subplots(), 0.85 / len(names)
    for rank, name in enumerate(names):
        own = [row for row in rows if row["implementation"] == name]
        places = [cases.index(row["case"]) + (rank - (len(names) - 1) / 2) * height for row in own]
        bars = axes.barh(places, [row[column] for row in own], height, label=name)
        axes.bar_label(bars, [_cell(row[column]) for row in own], padding=2, fontsize=8)
    axes.set_yticks(range(len(cases)), cases)
    axes.set(xlabel=column, title=title)
    if max(row[column] for row in rows) > 20 * min(row[column] for row in rows):
        axes.set(xscale="log", xlabel=f"{column} (log scale)")
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=min(len(names), 3), frameon=False)
    figure.savefig(path, dpi=110)


def plot_curves(suites: dict[str, list[Row]], column: str, title: str, path: Path) -> None:
    """Draw a panel for each suite, with a curve for each implementation across its cases."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(suites), 3.6), layout="constrained")
    for axes, (suite, rows) in zip(
        figure.subplots(ncols=len(suites), squeeze=False)[0], suites.items(), strict=True
    ):
        for name in dict.fromkeys(row["implementation"] for row in rows):
            own = [row for row in rows if row["implementation"] == name]
            axes.plot([row["case"] for row in own], [row[column] for row in own], "o-", label=name)
        axes.set(xlabel=suite, ylabel=column, ylim=0)
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def write_report(
    results: dict[str, Any], stored: Path, suite: str, column: str, sweeps: Sequence[str] = ()
) -> None:
    """Store `results` in a package's `benchmarks` folder, and refresh its README and plots.

    `column` is plotted as bars for `suite`, and as curves for the suites named in `sweeps`.
    """
    if stored.exists():
        earlier = json.loads(stored.read_text())
        missing = set(earlier["suites"]) - set(results["suites"])
        if missing and earlier["environment"] != results["environment"]:
            raise ValueError(f"results from another set-up must cover {sorted(missing)} too")
        results = {**results, "suites": {**earlier["suites"], **results["suites"]}}
    readme = stored.parents[1] / "README.md"
    readme.write_text(fill_readme(readme.read_text("utf-8"), results, sweeps), "utf-8")
    stored.write_text(json.dumps(results, indent=1) + "\n")
    gpu = results["environment"]["gpu"]
    plot(results["suites"][suite], column, gpu, stored.with_suffix(".png"))
    if sweeps:
        swept = {name: results["suites"][name] for name in sweeps}
        plot_curves(swept, column, gpu, stored.with_name("sweeps.png"))
