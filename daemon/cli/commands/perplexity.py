"""`treadle perplexity`."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from treadle.daemon.cli.flags import memory as flags
from treadle.daemon.cli.flags.model import OverrideKv, parse_overrides
from treadle.daemon.cli.flags.rope import rope_choices, with_rope_flags

JSON_VERSION = 1


@with_rope_flags
def perplexity(
    text: Annotated[str, typer.Option("-f", "--file", metavar="TEXT", help="The text to predict.")],
    model: flags.Model = None,
    hf_repo: flags.HfRepo = None,
    override_kv: OverrideKv = None,
    ctx: Annotated[
        int, typer.Option("-c", "--ctx", "--ctx-size", metavar="N", min=4, max=1 << 24, help="Tokens in a chunk.")
    ] = 512,
    chunks: Annotated[int | None, typer.Option(metavar="N", min=1, help="Stop after this many.")] = None,
    threads: flags.Threads = 0,
    device: flags.Device = "auto",
    key_type: flags.KeyType = "f16",
    value_type: flags.ValueType = "f16",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    **rope_flags: Any,
) -> None:
    """Measure how well a model predicts a text, by llama-perplexity's method."""
    from treadle.daemon.deployments.local_model import advancing, loaded, text_tokens
    from treadle.daemon.settings.serve import ServeSettings
    from treadle.daemon.terminal.progress import showing
    from treadle.workers.evaluation.perplexity import chunked
    from treadle.workers.files.gguf.overrides import open_overridden
    from treadle.workers.files.sources.resolve import resolve_model
    from treadle.workers.text.tokenizer import Tokenizer

    flags.check_one_model(model, hf_repo)
    options = ServeSettings(
        threads=flags.chosen(threads),
        device=flags.checked_device(device),
        key_type=flags.cache_type(key_type, "--cache-type-k"),
        value_type=flags.cache_type(value_type, "--cache-type-v"),
        rope=rope_choices(rope_flags),
        overrides=parse_overrides(override_kv),
    )
    with showing() as display:
        file = open_overridden(resolve_model(model, hf_repo, display.progress), options.overrides)
        tokenizer = Tokenizer.from_file(file)
        tokens = text_tokens(text, tokenizer, ctx, chunks and chunks * ctx)
        count = min(len(tokens) // ctx, chunks or len(tokens))
        bos = tokenizer.added_bos
        with loaded(options, file, ctx, display) as engine:
            if engine.model.spec.rope.note:
                display.say(engine.model.spec.rope.note)
            result = chunked(engine.model, tokens, ctx, count, bos, advancing(display, "Measuring", count * (ctx - 1)))
    if as_json:
        print(json.dumps({"version": JSON_VERSION, "ctx": ctx} | asdict(result), indent=2))
    else:
        print(
            f"Perplexity {result.perplexity:.4f} +/- {result.error:.4f}, "
            f"over {result.scored_tokens:,} tokens in {result.chunks} chunks of {ctx:,}"
        )
