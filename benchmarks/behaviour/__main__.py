"""The command line of the recorder: `record` and `compare`."""

import argparse
import json
import sys
import time
from pathlib import Path

from benchmarks import behaviour
from benchmarks.behaviour.command import Treadle
from benchmarks.behaviour.compare import compare
from benchmarks.behaviour.models import ensure_models, model_digests
from benchmarks.behaviour.sections import fields, help_texts, metrics, replies, settings, tokens

SECTIONS = {
    "tokens": tokens.record,
    "help": help_texts.record,
    "replies": replies.record,
    "fields": fields.record,
    "settings": settings.record,
    "metrics": metrics.record,
}


def record(folder: Path, sections: list[str], tree: Path | None, models: Path) -> None:
    """Write a file for each of the sections, and one that identifies the models."""
    treadle = Treadle(ensure_models(models), tree)
    print(f"Recording {treadle.package_folder()} with the models in {treadle.models}", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "models.json").write_text(json.dumps(model_digests(treadle.models), indent=1))
    for section in sections:  # A run that fails must not leave an earlier run's outcomes to be compared.
        (folder / f"{section}.json").unlink(missing_ok=True)
    for section in sections:
        start = time.monotonic()
        outcomes = SECTIONS[section](treadle)
        lines = [f"{json.dumps(case)}: {json.dumps(outcome)}" for case, outcome in outcomes.items()]
        (folder / f"{section}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        print(f"{section}: {len(outcomes):,} cases in {time.monotonic() - start:.0f} s", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=behaviour.__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record", help="record one tree")
    recording.add_argument("folder", type=Path)
    recording.add_argument("--tree", type=Path, help="the root of the tree to record; by default, PYTHONPATH decides")
    recording.add_argument("--models", type=Path, help="written if absent; by default, `models` beside the folder")
    comparing = commands.add_parser("compare", help="compare two recordings; the exit status is 1 if they differ")
    comparing.add_argument("old", type=Path)
    comparing.add_argument("new", type=Path)
    comparing.add_argument("--limit", type=int, default=40, help="the most cases to print for a section")
    for command in (recording, comparing):
        command.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="these sections")
    args = parser.parse_args()

    if args.command == "compare":
        return 0 if compare(args.old, args.new, ["models", *args.only], args.limit) else 1
    if args.tree and not (args.tree / "src" / "treadle").is_dir():
        parser.error(f"{args.tree} has no src/treadle")
    record(args.folder, args.only, args.tree, args.models or args.folder.resolve().parent / "models")
    return 0


if __name__ == "__main__":
    sys.exit(main())
