"""Compares a benchmark's figures in two source trees, by running each tree's own copy of it in turn.

Alternating the trees spreads the machine's changing speed over both, so a difference of a few percent can be seen.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

THIS_TREE = Path(__file__).resolve().parents[1]
LEAST_PAIRS = 9

Figures = dict[str, float]  # costs, by name: less is better


def add_comparison_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--against", type=Path, metavar="OTHER_TREE", help="compare with that tree's own benchmark")
    parser.add_argument("--pairs", type=int, default=LEAST_PAIRS, help="of runs, with --against")
    parser.add_argument("--json", action="store_true", help="print the figures that --against reads")


def compare_trees(
    module: str, arguments: list[str], other_tree: Path, pairs: int, same_benchmark: bool = False
) -> None:
    """Print each figure's median in both trees, their ratio, and how far the ratios of single pairs spread.

    With `same_benchmark`, this tree's copy of the benchmark is run on both trees' code.
    """
    if pairs < LEAST_PAIRS:
        print(f"Fewer than {LEAST_PAIRS} pairs show only that the benchmark runs.")
    these_runs: list[Figures] = []
    other_runs: list[Figures] = []
    turns = [(THIS_TREE, these_runs), (other_tree.resolve(), other_runs)]
    for _ in range(pairs):
        for tree, runs in turns:
            runs.append(_run(tree, THIS_TREE if same_benchmark else tree, module, arguments))
        turns.reverse()  # so that neither tree always goes first

    print(f"{f'Medians of {pairs} pairs':<28}{'this tree':>12}{'other':>12}{'this/other':>12}  range of pairs")
    for name in these_runs[0]:
        these, others = [run[name] for run in these_runs], [run[name] for run in other_runs]
        ratios = [this / other for this, other in zip(these, others, strict=True)]
        this, other = statistics.median(these), statistics.median(others)
        print(f"{name:<28}{this:12.3f}{other:12.3f}{this / other:12.3f}  {min(ratios):.3f} to {max(ratios):.3f}")


def _run(tree: Path, benchmark_tree: Path, module: str, arguments: list[str]) -> Figures:
    command = [sys.executable, "-m", module, *arguments, "--json"]
    variables = os.environ | {"PYTHONPATH": str(tree / "src")}
    result = subprocess.run(command, cwd=benchmark_tree, env=variables, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        sys.exit(f"{module} failed in {tree}. Both trees need a version of it that takes --json, and built kernels.")
    return json.loads(result.stdout)
