"""`treadle inspect`: what a model is, and whether it can be served."""

import json
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.daemon.cli.flags.typer_options import JsonFlag, with_flags
from treadle.daemon.settings.errors import InvalidSettingError
from treadle.daemon.settings.flags.model import ModelFlags
from treadle.workers.protocol.errors import ModelError

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings

JSON_VERSION = 1  # keys may be added within a version, and are never changed or removed
_MAX_LINE_CHARACTERS = 1000
_TOKENIZER_NAMES = {
    "bert": "WordPiece",
    "t5": "Unigram",
    "gpt2": "byte-level BPE",
    "llama": "SentencePiece",
    "gemma4": "Gemma 4's BPE",
}


@with_flags
def inspect(
    *,
    file: Annotated[str | None, typer.Argument(metavar="[FILE]", help="The same as -m FILE.")] = None,
    model: ModelFlags,
    as_json: JsonFlag = False,
) -> None:
    """Show what a model is, from its header. The exit status is 0 if it can be served, and 1 if not."""
    from treadle.daemon.settings.serve import ServeSettings

    if file is not None:
        if model.names_model:
            raise InvalidSettingError("name one model, with FILE, -m PATH or -hf REPO")
        model = replace(model, model=file)
    report = {"version": JSON_VERSION, **_describe(model.apply(ServeSettings()))}
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print("\n".join(_escape_for_terminal(line) for line in _report_lines(report)))
    raise typer.Exit(0 if report["servable"] else 1)


def _describe(settings: "ServeSettings") -> dict[str, Any]:
    from treadle.daemon.terminal.progress import progress_display
    from treadle.workers.files.sources.preview import previewing
    from treadle.workers.models.description import describe_model, describe_refused_model

    with previewing() as preview, progress_display() as display:
        try:
            path = preview.resolve(settings.model, settings.hf_repo, display.progress)
        except ModelError as error:
            description = describe_refused_model(settings.model or settings.hf_repo or "", str(error))
        else:
            description = describe_model(path, settings.overrides)
    problems = [preview.shown(problem) for problem in description["problems"]]
    return description | {"path": preview.shown(description["path"]), "problems": problems}


def _report_lines(report: dict[str, Any]) -> list[str]:
    """The report for a person. What the file does not say is left out."""
    rows = {
        "File": _describe_file(report),
        "Name": report["name"],
        "Architecture": _join_known(
            report["architecture"],
            "an encoder" if report["is_encoder"] else "",
            _phrase("{:,} layers", report["layers"]),
            _phrase("{:,} heads", report["heads"]),
            _phrase("{:,} KV heads", report["kv_heads"]),
            _phrase("width {:,}", report["width"]),
            _phrase("{} experts", report["experts"]),
            _phrase("{} for a token", report["experts_used"]),
        ),
        "Pooling": report["pooling"],
        "Parameters": _phrase("{:,}", report["parameters"]),
        "Formats": ", ".join(f"{entry['type']} {entry['share']:.1%}" for entry in report["formats"]),
        "Conversion": _describe_conversion(report["conversion"]),
        "Context": _join_known(
            _phrase("{:,} tokens", report["context_tokens"]), _phrase("sliding window {:,}", report["window_tokens"])
        ),
        "RoPE": _describe_rope(report["rope"]),
        "Tokenizer": _describe_tokenizer(report["tokenizer"]),
        "End tokens": " ".join(report["tokenizer"]["end_tokens"] or ()),
        "Chat template": _describe_template(report["chat_template"]) if report["tokenizer"]["tokens"] else "",
    }
    if report["is_encoder"]:  # It generates nothing.
        del rows["End tokens"], rows["Chat template"]
    table = [f"{label:<15}{text}" for label, text in rows.items() if text]
    verdict = [f"It cannot be served: {problem}" for problem in report["problems"]] or ["It can be served."]
    return [*table, "", *report["warnings"], *verdict]


def _describe_file(report: dict[str, Any]) -> str:
    from treadle.workers.memory.size_text import format_size

    part_count = len(report["parts"])
    return _join_known(
        report["path"],
        format_size(report["bytes"]) if report["bytes"] else "",
        f"{part_count} parts" if part_count > 1 else "",
    )


def _describe_conversion(conversion: dict[str, Any] | None) -> str:
    from treadle.workers.memory.size_text import format_size

    if not conversion:
        return ""
    return (
        f"{', '.join(conversion['from'])} to {conversion['to']} at each start: "
        f"{format_size(conversion['file_bytes'])} of the file take {format_size(conversion['memory_bytes'])} of memory"
    )


def _describe_rope(rope: dict[str, Any]) -> str:
    return _join_known(
        _phrase("base {:,.10g}", rope["freq_base"]),
        _phrase("{} scaling", rope["scaling"]) if rope["scaling"] != "none" else "",
        _phrase("factor {:g}", rope["factor"]) if rope["factor"] != 1 else "",
        _phrase("factors in {}", " and ".join(rope["factor_tensors"])),
    )


def _describe_tokenizer(tokenizer: dict[str, Any]) -> str:
    return _join_known(
        _TOKENIZER_NAMES.get(tokenizer["model"], tokenizer["model"]),
        _phrase("pre-tokenizer {}", tokenizer["pre"]) if tokenizer["model"] not in ("llama", "bert", "t5") else "",
        _phrase("{:,} tokens", tokenizer["tokens"]),
    )


def _describe_template(template: dict[str, Any]) -> str:
    if not template["source"]:
        return "none, so chat needs --chat-template or --chat-template-file"
    length = f"{len(template['source']):,} characters"
    if template["problem"]:
        return f"{length}; it fails on one user message: {template['problem']}"
    return length


def _phrase(pattern: str, value: object) -> str:
    """The value in its pattern, or nothing if the value is not known."""
    return pattern.format(value) if value else ""


def _join_known(*phrases: object) -> str:
    return ", ".join(str(phrase) for phrase in phrases if phrase)


def _escape_for_terminal(line: str) -> str:
    """The line with escapes for whatever a terminal would act on, or cannot show. A file's text is untrusted."""
    text = "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in line[:_MAX_LINE_CHARACTERS]
    )
    if len(line) > _MAX_LINE_CHARACTERS:
        text += "..."
    return text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)
