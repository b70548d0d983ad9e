"""What speculation gains and costs, through Ray and HTTP: python -m benchmarks.speculation MODEL.gguf

Two daemons, one with --no-speculation, take turns. Each figure is the median of the rounds' ratios of their speeds, and
both must give the same text.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from tests.support.server import Server, serving

CODE = '''def load_orders(path, minimum=0):
    """Read the orders in a file, and keep those that are large enough."""
    orders = []
    with open(path, encoding="utf-8") as handle:
        for number, line in enumerate(handle, start=1):
            fields = line.strip().split(",")
            if len(fields) != 3:
                raise ValueError(f"line {number} should have three fields")
            name, quantity, price = fields[0], int(fields[1]), float(fields[2])
            if quantity * price >= minimum:
                orders.append({"name": name, "quantity": quantity, "price": price})
    return sorted(orders, key=lambda order: order["name"])
'''
EDIT = f"""```python
{CODE}```

The same function, with `orders` renamed to `rows`:

```python
def load_rows(path, minimum=0):
    \"""Read the rows"""
TOPICS = [
    *("rivers", "bees", "glass", "chess", "volcanoes", "bread", "maps", "sleep"),
    *("trains", "salt", "clocks", "owls", "paper", "tides", "wool", "ice"),
]


def chat(topic: str, seed: int) -> dict:
    messages = [{"role": "user", "content": f"Write an essay about {topic}."}]
    return {"messages": messages, "max_tokens": 160, "ignore_eos": True, "seed": seed}


TASKS = {
    "Copy and edit, one user": lambda seed: [{"prompt": EDIT, "max_tokens": 200, "stop": "```", "seed": seed}],
    "Free text, one user": lambda seed: [chat(TOPICS[seed % len(TOPICS)], seed)],
    "Free text, four users": lambda seed: [chat(topic, seed) for topic in TOPICS[:4]],
    "Free text, sixteen users": lambda seed: [chat(topic, seed) | {"max_tokens": 48} for topic in TOPICS],
}


def timed(server: Server, bodies: list[dict]) -> tuple[float, list]:
    """The prompts go once beforehand, so that only the answers are timed."""

    def ask(body: dict) -> list:
        return server.ask("/v1/chat/completions" if "messages" in body else "/v1/completions", body)["choices"]

    with ThreadPoolExecutor(len(bodies)) as users:
        list(users.map(ask, [body | {"max_tokens": 1} for body in bodies]))
        start = time.perf_counter()
        answers = list(users.map(ask, bodies))
    return time.perf_counter() - start, answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with serving("-m", args.model) as speculative, serving("-m", args.model, "--no-speculation") as plain:
        print("| Task | Speed with speculation | Least | Most |\n|---|---|---|---|")
        for name, task in TASKS.items():
            ratios = []
            for seed in range(args.rounds):
                runs = {server: timed(server, task(seed)) for server in (speculative, plain)[:: -1 if seed % 2 else 1]}
                assert runs[speculative][1] == runs[plain][1]
                ratios.append(runs[plain][0] / runs[speculative][0])
            print(f"| {name} | {median(ratios):.2f} | {min(ratios):.2f} | {max(ratios):.2f} |", flush=True)


if __name__ == "__main__":
    main()
