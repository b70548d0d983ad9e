"""Checks that `treadle serve` knows every flag in a llama-server's --help, and takes as many values for it.

python benchmarks/peer_flags.py PATH/TO/llama-server
"""

import re
import subprocess
import sys
from collections import Counter

import typer

from treadle.daemon.cli.commands.serve import serve
from treadle.daemon.settings.peer_flags import find_peer_flag


def main(peer: str) -> int:
    app = typer.Typer(add_completion=False)
    app.command()(serve)
    options = typer.main.get_command(app).params
    ours = {flag: 0 if each.is_flag else each.nargs for each in options for flag in (*each.opts, *each.secondary_opts)}
    ours |= {"-h": 0, "--help": 0}
    shown = subprocess.run([peer, "--help"], capture_output=True, text=True, check=True).stdout
    verdicts: Counter[str] = Counter()
    for flags, value in re.findall(r"^(--?\w[\w.-]*(?:, +--?\w[\w.-]*)*)( \S)?", shown, re.MULTILINE):
        for flag in flags.replace(",", "").split():
            if flag in ours:
                verdict, takes_value = "ours", ours[flag]
            elif found := find_peer_flag(flag):
                verdict, takes_value = found.verdict, len(found.values)
            else:
                verdict, takes_value = "unknown", -1
            if verdict == "unknown" or bool(takes_value) != bool(value):
                verdict = "wrong"
                print(flag, "is unknown" if takes_value < 0 else "takes another number of values")
            verdicts[verdict] += 1
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return bool(verdicts["wrong"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
