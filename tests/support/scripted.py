"""A real daemon whose model says what a test tells it to: `python -m tests.support.scripted serve ...`.

A small model cannot choose a tool or reason. So each request takes the next text of a script, and is given a grammar
that allows only that text. Everything else, from the dialect to the engine, is as it is in service.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

SCRIPTED = (
    "env",
    f"PYTHONPATH={os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}",
    sys.executable,
    "-m",
    __spec__.name,
)


def script(server, *texts):
    """Have the server's next requests answered with these texts, in turn."""
    (server.temp / "script.json").write_text(json.dumps(texts))


def prompts(server):
    """The text of each prompt so far."""
    return [json.loads(line) for line in (server.temp / "prompts.jsonl").read_text().splitlines()]


def main():
    from treadle.daemon import cli
    from treadle.daemon.dialects import reply_stream
    from treadle.daemon.generation.builder import RequestBuilder
    from treadle.workers.constraints.answer_grammar import ANSWER_LARK_PREFIX
    from treadle.workers.constraints.translator import grammar_from_lark

    folder = Path(os.environ["TMPDIR"])
    script_file = folder / "script.json"
    build = RequestBuilder.build

    def build_scripted(builder):
        prepared = build(builder)
        with (folder / "prompts.jsonl").open("a") as log:
            print(json.dumps(builder._model.tokenizer.decode(prepared.requests[0].prompt)), file=log)
        texts = json.loads(script_file.read_text()) if script_file.exists() else []
        if not texts:
            return prepared
        script_file.write_text(json.dumps(texts[1:]))
        grammar = grammar_from_lark(f"{ANSWER_LARK_PREFIX}\nstart: {json.dumps(texts[0], ensure_ascii=False)}")
        return replace(prepared, requests=[replace(request, grammar=grammar) for request in prepared.requests])

    RequestBuilder.build = build_scripted
    reply_stream.KEEP_ALIVE_SECONDS = 0.02  # so that every client meets its dialect's keep-alive
    cli.main()


if __name__ == "__main__":
    main()
