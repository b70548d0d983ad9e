"""`treadle inspect`: what a GGUF file is, and whether it can be served."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.daemon.cli.flags.model import OverrideKv, parse_overrides

JSON_VERSION = 1  # keys may be added within a version, and are never changed or removed
_MAX_LINE_CHARACTERS = 1000
_TOKENIZERS = {"gpt2": "byte-level BPE", "llama": "SentencePiece"}


def inspect(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A GGUF file, or any part of a split one.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    override_kv: OverrideKv = None,
) -> None:
    """Show what a GGUF file is. The exit status is 0 if it can be served, and 1 if not."""
    from treadle.workers.models.description import describe

    report = {"version": JSON_VERSION, **describe(Path(file), parse_overrides(override_kv))}
    print(json.dumps(report, indent=2) if as_json else "\n".join(map(_harmless, _in_words(report))))
    raise typer.Exit(0 if report["servable"] else 1)


def _in_words(report: dict[str, Any]) -> list[str]:
    from treadle.workers.memory.planner import show_bytes

    rope, tokenizer, template, parts = (report[key] for key in ("rope", "tokenizer", "chat_template", "parts"))
    cost = report["conversion"]
    rows = {
        "File": _listed(
            ("{}", report["path"]),
            ("{}", report["bytes"] and show_bytes(report["bytes"])),
            ("{} parts", len(parts) > 1 and len(parts)),
        ),
        "Name": report["name"],
        "Architecture": _listed(
            ("{}", report["architecture"]),
            *((f"{{:,}} {key.replace('kv_', 'KV ')}", report[key]) for key in ("layers", "heads", "kv_heads")),
            ("width {:,}", report["width"]),
            ("{} experts", report["experts"]),
            ("{} for a token", report["experts_used"]),
        ),
        "Parameters": _listed(("{:,}", report["parameters"])),
        "Formats": ", ".join(f"{each['type']} {each['share']:.1%}" for each in report["formats"]),
        "Conversion": cost
        and f"{', '.join(cost['from'])} to {cost['to']} at each start: {show_bytes(cost['file_bytes'])} of the file "
        f"take {show_bytes(cost['memory_bytes'])} of memory",
        "Context": _listed(("{:,} tokens", report["context_tokens"]), ("sliding window {:,}", report["window_tokens"])),
        "RoPE": _listed(
            ("base {:,.10g}", rope["freq_base"]),
            ("{} scaling", rope["scaling"] != "none" and rope["scaling"]),
            ("factor {:g}", rope["factor"] != 1 and rope["factor"]),
            ("factors in {}", " and ".join(rope["factor_tensors"])),
        ),
        "Tokenizer": _listed(
            ("{}", _TOKENIZERS.get(tokenizer["model"], tokenizer["model"])),
            ("pre-tokenizer {}", tokenizer["model"] != "llama" and tokenizer["pre"]),
            ("{:,} tokens", tokenizer["tokens"]),
        ),
        "End tokens": " ".join(tokenizer["end_tokens"] or ()),
        "Chat template": tokenizer["tokens"] and _template(template["source"], template["problem"]),
    }
    verdict = [f"It cannot be served: {problem}" for problem in report["problems"]] or ["It can be served."]
    return [*(f"{label:<15}{text}" for label, text in rows.items() if text), "", *report["warnings"], *verdict]


def _listed(*facts: tuple[str, object]) -> str:
    """Each value that is known, in its phrase."""
    return ", ".join(phrase.format(value) for phrase, value in facts if value)


def _template(source: str | None, problem: str | None) -> str:
    if not source:
        return "none, so chat needs --chat-template or --chat-template-file"
    return f"{len(source):,} characters" + (f"; it fails on one user message: {problem}" if problem else "")


def _harmless(line: str) -> str:
    """A file's text is untrusted, so whatever a terminal would act on, or cannot show, is written as an escape."""
    kept = (each if each.isprintable() else ascii(each)[1:-1] for each in line[:_MAX_LINE_CHARACTERS])
    text = "".join(kept) + "..." * (len(line) > _MAX_LINE_CHARACTERS)
    return text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)
