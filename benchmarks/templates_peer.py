"""Compares the prompts of chats with llama-server's, for every public chat template.

    python -m benchmarks.templates_peer FOLDER [PART_OF_A_NAME]

FOLDER holds llama-server. It fails if a prompt differs and docs/chat.md does not name that template.
"""

import difflib
import sys
import tempfile
import urllib.error
from pathlib import Path
from typing import Any

from benchmarks.peer_server import llama_server, post
from tests.support.chats import TIME, call, say
from tests.support.models import shared_data, write_tiny_model
from treadle.daemon.chat.prompt import chat_input
from treadle.daemon.dialects.openai.chat_completions import ChatFields
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.protocol.errors import InputError
from treadle.workers.text.chat.fitting import fit_to_template
from treadle.workers.text.chat.template import ChatTemplate
from treadle.workers.text.tokenizer import Tokenizer

TURNS = [say("user", "Name a fruit."), say("assistant", "A fig."), say("user", "And another?")]
CHATS = {
    "one message": TURNS[:1],
    "a system message": [say("system", "Be brief."), TURNS[0]],
    "three turns": TURNS,
    "a system message and three turns": [say("system", "Be brief."), *TURNS],
}
CALLS = [call("abc123XYZ", "get_time", '{"zone": "Paris"}')]
TOOL_ROUND = [
    say("system", "Be brief."),
    say("user", "When?"),
    say("assistant", "", reasoning_content="Look it up.", tool_calls=CALLS),
    say("tool", "noon", tool_call_id="abc123XYZ", name="get_time"),
]
TOOL_CHATS = {
    "tools": TOOL_ROUND[:2],
    "a call and its result": TOOL_ROUND,
    "a turn after a call": [*TOOL_ROUND, say("assistant", "At noon."), say("user", "Thanks.")],
}
REFUSED = "(refused)"


def our_prompt(template: ChatTemplate, body: dict[str, Any]) -> str:
    """As /apply-template makes it, without a server to start for each template."""
    try:
        chat, _ = fit_to_template(chat_input(ChatFields.parse(body).prompt(), {}), template)
        return template.render(chat.messages, **chat.template_options)
    except InputError as error:
        return f"{REFUSED} {error}"


def peer_prompt(url: str, body: dict[str, Any]) -> str:
    try:
        return str(post(f"{url}/apply-template", body)["prompt"])
    except urllib.error.HTTPError as error:
        return f"{REFUSED} {error.read().decode()[:200]}"


def differences(programs: Path, model: Path, path: Path, tokenizer: Tokenizer) -> list[str]:
    template, found = ChatTemplate(path.read_text(), tokenizer), []
    bodies: dict[str, dict[str, Any]] = {name: {"messages": messages} for name, messages in CHATS.items()}
    if template.tool_format:  # For any other template, Treadle describes the tools in words of its own.
        bodies |= {name: {"messages": messages, "tools": [TIME]} for name, messages in TOOL_CHATS.items()}
    try:
        with llama_server(programs, "-m", model, "--chat-template-file", path, "-t", 1, "--no-warmup") as url:
            theirs = {name: peer_prompt(url, body) for name, body in bodies.items()}
    except SystemExit:
        return ["llama-server does not start with it"]
    for name, body in bodies.items():
        ours = our_prompt(template, body)
        if ours != theirs[name]:
            lines = difflib.ndiff(theirs[name].splitlines(keepends=True), ours.splitlines(keepends=True))
            found += [f"{name} (- llama-server, + Treadle):", *(repr(line) for line in lines if line[0] in "+-")]
    return found


def main(programs: Path, part_of_name: str = "") -> int:
    manual = (Path(__file__).resolve().parents[1] / "docs" / "chat.md").read_text()
    folders = shared_data("chat-templates"), shared_data("more-chat-templates")
    paths = [path for folder in folders for path in sorted(folder.glob("*.jinja")) if part_of_name in path.name]
    same = unexplained = 0
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder) / "tiny.gguf")
        tokenizer = Tokenizer.from_file(open_gguf(model))
        for path in paths:
            found = differences(programs, model, path, tokenizer)
            same += not found
            unexplained += bool(found) and f"`{path.stem}`" not in manual
            if found:
                print(path.stem, *found, sep="\n    ", flush=True)
    print(f"{same} of {len(paths)} templates give the same prompts. The manual lacks {unexplained} of the others.")
    return int(unexplained > 0)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]))
