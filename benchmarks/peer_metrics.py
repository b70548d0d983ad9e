"""Send two fresh servers the same requests, and print their `llamacpp:*` metrics side by side.

python benchmarks/peer_metrics.py PEER_URL TREADLE_URL   # start llama-server with --metrics -np 1
"""

import json
import sys
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families

OPENING = "The old lighthouse keeper climbed the stairs. " * 20
PROMPTS = (OPENING + "He saw", OPENING + "She heard", "Once upon a time")


def metrics_after_requests(url: str) -> dict[str, float]:
    for prompt in PROMPTS:
        body = {"prompt": prompt, "n_predict": 24, "ignore_eos": True, "temperature": 0}
        urlopen(f"{url}/completion", json.dumps(body).encode()).read()
    families = text_string_to_metric_families(urlopen(f"{url}/metrics").read().decode())
    return {family.name: family.samples[0].value for family in families if family.name.startswith("llamacpp:")}


if __name__ == "__main__":
    peer, ours = map(metrics_after_requests, sys.argv[1:3])
    for name in peer | ours:
        print(
            f"{name:45}", *(f"{metrics[name]:12.3f}" if name in metrics else f"{'-':>12}" for metrics in (peer, ours))
        )
