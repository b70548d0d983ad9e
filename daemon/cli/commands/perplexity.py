"""`treadle perplexity`: load a model in this process, and score a text with it."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from treadle.daemon.cli.flags.typer_options import JsonFlag, with_flags
from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.flags.devices import DeviceFlag, ThreadsFlag, parse_device
from treadle.daemon.settings.flags.memory import CacheTypeKFlag, CacheTypeVFlag, parse_cache_type, unless_automatic
from treadle.daemon.settings.flags.model import ModelFlags
from treadle.daemon.settings.flags.rope import RopeFlags

JSON_VERSION = 1


@with_flags
def perplexity(
    *,
    text_path: Annotated[str, typer.Option("-f", "--file", metavar="TEXT", help="The text to predict.")],
    model: ModelFlags,
    chunk_tokens: Annotated[
        int, FlagInfo("-c --ctx --ctx-size", metavar="N", min=4, max=1 << 24, help="Tokens in a chunk.")
    ] = 512,
    max_chunks: Annotated[int | None, FlagInfo("--chunks", metavar="N", min=1, help="Stop after this many.")] = None,
    threads: ThreadsFlag = 0,
    device: DeviceFlag = "auto",
    cache_type_k: CacheTypeKFlag = "f16",
    cache_type_v: CacheTypeVFlag = "f16",
    as_json: JsonFlag = False,
    rope: RopeFlags,
) -> None:
    """Measure how well a model predicts a text, by llama-perplexity's method."""
    from treadle.daemon.settings.serve import ServeSettings
    from treadle.daemon.terminal.local_model import local_engine, progress_counter, tokenize_file
    from treadle.daemon.terminal.progress import progress_display
    from treadle.workers.evaluation.perplexity import chunked_perplexity
    from treadle.workers.files.gguf.overrides import open_gguf_with_overrides
    from treadle.workers.files.sources.resolve import resolve_model
    from treadle.workers.text.tokenizer import Tokenizer

    settings = ServeSettings(
        threads=unless_automatic(threads),
        device=parse_device(device),
        key_type=parse_cache_type(cache_type_k, "--cache-type-k"),
        value_type=parse_cache_type(cache_type_v, "--cache-type-v"),
        rope=rope.choices(),
    )
    settings = model.apply(settings)
    with progress_display() as display:
        path = resolve_model(settings.model, settings.hf_repo, display.progress)
        file = open_gguf_with_overrides(path, settings.overrides)
        tokenizer = Tokenizer.from_file(file)
        max_tokens = None if max_chunks is None else max_chunks * chunk_tokens
        tokens = tokenize_file(text_path, tokenizer, chunk_tokens, max_tokens)
        chunk_count = len(tokens) // chunk_tokens
        if max_chunks is not None:
            chunk_count = min(chunk_count, max_chunks)
        with local_engine(settings, file, chunk_tokens, display) as engine:
            if engine.model.spec.rope.note:
                display.say(engine.model.spec.rope.note)
            advance = progress_counter(display, "Measuring", chunk_count * (chunk_tokens - 1))
            result = chunked_perplexity(
                engine.model, tokens, chunk_tokens, chunk_count, tokenizer.added_bos_id, advance
            )
    if as_json:
        print(json.dumps({"version": JSON_VERSION, "ctx": chunk_tokens} | asdict(result), indent=2))
    else:
        print(
            f"Perplexity {result.perplexity:.4f} +/- {result.error:.4f}, "
            f"over {result.scored_tokens:,} tokens in {result.chunks} chunks of {chunk_tokens:,}"
        )
