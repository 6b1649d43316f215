"""Writes saved results into the docs: each table between its markers, and the headline chart."""

import re
from html import escape
from pathlib import Path

from benchmarks.measure import Comparison, figure

ROOT = Path(__file__).parents[1]
HEADER = ["| Case | scorebeam | Compared with | Ratio | Note |", "|---|---|---|---|---|"]
HEADLINES = {
    ("tree_job", "Parquet, 10M rows"): "Scoring 10M rows of Parquet with 500 trees",
    ("tree_job", "CPU per row"): "The same job, in CPU time",
    ("kernel", "XGBoost, 500 trees of depth 6"): "The same trees, in memory on one core",
    ("explanations", "XGBoost, 500 trees of depth 6"): "Exact SHAP values for the same trees",
    ("estimator_job", "TFRecord, CPU per row"): "Scoring TFRecord with a TensorFlow DNN",
    ("rejoin", "Our own scores, 50M rows"): "Joining 50M of our scores to their rows",
    ("rejoin", "Wall time, 50M rows"): "Joining 50M shuffled predictions",
    ("rejoin", "CPU per row, 5M rows"): "The shuffled join against Beam's own, in CPU time",
}
CHARTED = [("tree_job", "Parquet, 10M rows"), ("tree_job", "Parquet, 10M rows, other peers")]
HEADLINE_CASES = {*HEADLINES, *CHARTED}


def publish(saved: dict[str, dict[str, Comparison]], root: Path = ROOT) -> None:
    """A row with no saved result stays as it is, so that a partial run can be published."""
    rows = {suite: [*map(table_row, cases.values())] for suite, cases in saved.items()}
    rows["headline"] = [
        _headline_row(title, saved[suite][case])
        for (suite, case), title in HEADLINES.items()
        if case in saved[suite]
    ]
    marked = set()
    for page in root / "README.md", root / "docs/performance.md":
        marked |= _update_tables(page, rows)
    for suite in sorted(suite for suite in rows.keys() - marked if rows[suite]):
        print(f"For its table, add <!-- table: {suite} --> and <!-- end --> to the page.")
    if all(case in saved[suite] for suite, case in CHARTED):
        (root / "docs/speed.svg").write_text(_chart([saved[s][case] for s, case in CHARTED]))


def table_row(result: Comparison) -> str:
    ratio = f"{figure(result.ratio)}x" if result.peers else ""
    peers = _peers(result, [*result.peers])
    return _row(result.case, _amount(result.ours, result.unit), peers, ratio, result.note)


def _headline_row(title: str, result: Comparison) -> str:
    best = (max if "/" in result.unit else min)(result.peers, key=result.peers.get)
    ours = _amount(result.ours, result.unit)
    return _row(title, ours, _peers(result, [best]), f"{figure(result.ratio)}x")


def _peers(result: Comparison, names: list[str]) -> str:
    return "; ".join(f"{name}: {_amount(result.peers[name], result.unit)}" for name in names)


def _amount(value: float, unit: str) -> str:
    return f"{value:,} {unit}" if isinstance(value, int) else f"{figure(value)} {unit}"


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _update_tables(page: Path, rows: dict[str, list[str]]) -> set[str]:
    """Replaces rows by their first cell and adds new ones. Returns the names of the tables."""
    table = re.compile(r"<!-- table: (\w+) -->\n(.*?)<!-- end -->", re.DOTALL)

    def updated(match: re.Match) -> str:
        shown = match[2].strip().splitlines() or HEADER
        merged = {line.split("|")[1]: line for line in [*shown, *rows.get(match[1], [])]}
        return "\n".join([f"<!-- table: {match[1]} -->", "", *merged.values(), "", "<!-- end -->"])

    text = page.read_text()
    page.write_text(table.sub(updated, text))
    return {name for name, _ in table.findall(text)}


def _chart(results: list[Comparison]) -> str:
    seconds = {"scorebeam": results[0].ours} | {n: s for r in results for n, s in r.peers.items()}
    title = "Seconds to score 10 million rows with 500 trees, on two cores"
    height, scale = 52 + 32 * len(seconds), 380 / max(seconds.values())
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{height}" '
        'font-family="sans-serif" font-size="14" fill="#1f2328">',
        f'<rect width="640" height="{height}" rx="6" fill="#fff"/>',
        f'<text x="16" y="26" font-weight="bold">{title}</text>',
    ]
    for index, name in enumerate(sorted(seconds, key=seconds.get)):
        top, width = 44 + 32 * index, round(seconds[name] * scale)
        colour = "#1f6feb" if name == "scorebeam" else "#afb8c1"
        lines += [
            f'<text x="182" y="{top + 16}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="190" y="{top}" width="{width}" height="22" fill="{colour}"/>',
            f'<text x="{198 + width}" y="{top + 16}">{seconds[name]:.1f} s</text>',
        ]
    return "\n".join([*lines, "</svg>", ""])
