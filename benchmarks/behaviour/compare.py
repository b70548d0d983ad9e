"""Finds and prints the differences between two recordings."""

import json
from pathlib import Path
from typing import Any

from benchmarks.behaviour.outcomes import WORDING, leaves

SHOWN_CHANGES = 3  # of one case
SHOWN_CHARACTERS = 160  # of one value
ABSENT = "(absent)"


def compare(old_folder: Path, new_folder: Path, sections: list[str], limit: int) -> bool:
    """Print what differs, and return whether the recordings agree in everything but the wording of errors."""
    agree = True
    for section in sections:
        paths = [folder / f"{section}.json" for folder in (old_folder, new_folder)]
        if missing := [str(path) for path in paths if not path.exists()]:
            print(f"{section}: NOT RECORDED in {' and '.join(missing)}")
            agree = False
            continue
        old, new = (json.loads(path.read_text()) for path in paths)
        different, reworded = differences(old, new)
        print(f"{section}: {len(old | new):,} cases, {len(different):,} differ, {len(reworded):,} only reworded")
        _print_some("DIFFERENT", different, limit)
        _print_some("reworded (allowed)", reworded, limit)
        agree = agree and not different
    print("The recordings agree." if agree else "The recordings DIFFER.")
    return agree


def differences(old: dict[str, Any], new: dict[str, Any]) -> tuple[list[str], list[str]]:
    """A description of each case that differs, and of each that differs only in an error's wording."""
    different, reworded = [], []
    for case in old | new:
        if case not in old or case not in new:
            different.append(f"{case}: only in the {'old' if case in old else 'new'} recording")
            continue
        if json.dumps(old[case]) == json.dumps(new[case]):
            continue
        # As text, because Python takes 1, 1.0 and true to be equal.
        before = {path: json.dumps(value) for path, value in leaves(old[case])}
        after = {path: json.dumps(value) for path, value in leaves(new[case])}
        changed = [path for path in before | after if before.get(path) != after.get(path)]
        forbidden = [path for path in changed if not (path.endswith(WORDING) and path in before and path in after)]
        if forbidden:
            different.append(_describe(case, forbidden, before, after))
        elif changed:
            reworded.append(_describe(case, changed, before, after))
    return different, reworded


def _describe(case: str, paths: list[str], before: dict[str, str], after: dict[str, str]) -> str:
    lines = [case]
    for path in paths[:SHOWN_CHANGES]:
        old, new = before.get(path, ABSENT), after.get(path, ABSENT)
        start = _start_of_excerpt(old, new)
        excerpt = slice(start, start + SHOWN_CHARACTERS)
        lines.append(f"      {path}: {old[excerpt]} -> {new[excerpt]}")
    if len(paths) > SHOWN_CHANGES:
        lines.append(f"      and {len(paths) - SHOWN_CHANGES} more values")
    return "\n".join(lines)


def _start_of_excerpt(old: str, new: str) -> int:
    """Where to start showing two long values, so that their first difference is in view."""
    unequal = (index for index, (left, right) in enumerate(zip(old, new, strict=False)) if left != right)
    first_difference = next(unequal, min(len(old), len(new)))
    return max(0, first_difference - SHOWN_CHARACTERS // 2)


def _print_some(label: str, descriptions: list[str], limit: int) -> None:
    for description in descriptions[:limit]:
        print(f"  {label} {description}")
    if len(descriptions) > limit:
        print(f"  {label}: {len(descriptions) - limit:,} more, which a higher --limit shows")
