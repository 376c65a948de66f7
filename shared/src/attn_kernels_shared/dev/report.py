"""Make a README's tables and plot from a benchmark's JSON."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..figures import Row, markdown_table, plot, plot_curves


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


def write_report(
    results: dict[str, Any],
    stored: Path,
    suite: str,
    column: str,
    sweeps: Sequence[str] = (),
    page: str = "README.md",
) -> None:
    """Store `results` in a `benchmarks` folder, and refresh its plots and the `page` beside it.

    `column` is plotted as bars for `suite`, and as curves for the suites named in `sweeps`.
    """
    if stored.exists():
        earlier = json.loads(stored.read_text())
        missing = set(earlier["suites"]) - set(results["suites"])
        if missing and earlier["environment"] != results["environment"]:
            raise ValueError(f"results from another set-up must cover {sorted(missing)} too")
        results = {**results, "suites": {**earlier["suites"], **results["suites"]}}
    readme = stored.parents[1] / page
    readme.write_text(fill_readme(readme.read_text("utf-8"), results, sweeps), "utf-8")
    stored.write_text(json.dumps(results, indent=1) + "\n")
    gpu = results["environment"]["gpu"]
    plot(results["suites"][suite], column, gpu, stored.with_suffix(".png"))
    if sweeps:
        swept = {name: results["suites"][name] for name in sweeps}
        plot_curves(swept, column, gpu, stored.with_name("sweeps.png"))
