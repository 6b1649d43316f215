"""Runs the named suites, or all of them, and prints a Markdown table of ratios."""

import argparse
import importlib
import pkgutil
import re

from benchmarks import suites
from benchmarks.measure import Comparison


def table_row(result: Comparison) -> str:
    peers = ", ".join(f"{name} {figure(rate)}" for name, rate in result.peers.items())
    target = "" if result.target is None else f"{result.target:.3g}x"
    if result.target is not None and result.ratio < result.target:
        target += ", **missed**"
    ours = f"{figure(result.ours)} {result.unit}"
    return f"| {result.case} | {ours} | {peers} | {result.ratio:.2f}x | {target} | {result.note} |"


def figure(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="benchmarks/run.sh", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(names))
    parser.add_argument("--only", default="", help="run the cases that this pattern finds")
    arguments = parser.parse_args()
    for name in arguments.suites or names:
        suite = importlib.import_module(f"benchmarks.suites.{name}")
        print(f"\n### {name}\n\n| Case | scorebeam | Peers | Ratio | Target | Note |")
        print("|---|---|---|---|---|---|", flush=True)
        for result in suite.run(lambda case: bool(re.search(arguments.only, case))):
            print(table_row(result), flush=True)


if __name__ == "__main__":
    main()
