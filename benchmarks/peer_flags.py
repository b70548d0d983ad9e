"""Checks that `treadle serve` knows every flag in a llama-server's --help, and takes as many values for it.

python benchmarks/peer_flags.py PATH/TO/llama-server
"""

import re
import subprocess
import sys
from collections import Counter

from treadle.daemon.settings.declaration import declared_settings
from treadle.daemon.settings.flags.serve import ServeFlags
from treadle.daemon.settings.sources.command_line import settings_by_flag
from treadle.daemon.settings.sources.peer_flags import find_peer_flag


def main(peer_path: str) -> int:
    """Print each flag that is wrong, and then a count of the verdicts. Returns the exit status."""
    settings = settings_by_flag(declared_settings(ServeFlags))
    our_value_counts = {flag: setting.value_count for flag, setting in settings.items()} | {"-h": 0, "--help": 0}
    peer_help = subprocess.run([peer_path, "--help"], capture_output=True, text=True, check=True).stdout
    verdicts: Counter[str] = Counter()
    for flags, metavar in re.findall(r"^(--?\w[\w.-]*(?:, +--?\w[\w.-]*)*)( \S)?", peer_help, re.MULTILINE):
        for flag in flags.replace(",", "").split():
            verdicts[judge(flag, bool(metavar), our_value_counts)] += 1
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return 1 if verdicts["wrong"] else 0


def judge(flag: str, takes_value: bool, our_value_counts: dict[str, int]) -> str:
    """What `treadle serve` does with one of the peer's flags, or "wrong" once the fault is printed."""
    if flag in our_value_counts:
        verdict = "ours"
        value_count = our_value_counts[flag]
    elif peer_flag := find_peer_flag(flag):
        verdict = peer_flag.verdict
        value_count = len(peer_flag.value_patterns)
    else:
        print(flag, "is unknown")
        return "wrong"
    if (value_count > 0) != takes_value:
        print(flag, "takes another number of values")
        return "wrong"
    return verdict


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
