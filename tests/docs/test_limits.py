"""The values in limits.md are those of the code's constants."""

from importlib import import_module

import pytest

from tests.docs.pages import section, table_rows

# A row's first cell, the constant under `treadle`, and the unit in which the row gives it.
LIMITS = [
    ("The request line, and each header", "daemon.http.connections.MAX_HEADER_BYTES", "KiB"),
    ("Time for a TLS handshake and a request's headers", "daemon.http.connections.HEADER_SECONDS", "s"),
    ("An idle keep-alive connection", "daemon.http.connections.IDLE_SECONDS", "s"),
    ("A body, also once gzip or deflate is inflated", "daemon.http.body.MAX_BODY_BYTES", "MiB"),
    ("A body, if any of the daemon's models takes images", "daemon.http.body.MAX_IMAGE_BODY_BYTES", "MiB"),
    ("Images in one call", "daemon.fields.images.MAX_IMAGES", ""),
    ("An image's file", "daemon.fields.images.MAX_IMAGE_BYTES", "MiB"),
    ("An image's pixels", "daemon.images.decoding.MAX_IMAGE_PIXELS", ""),
    ("One call's images, once resized", "daemon.images.prompt_images.MAX_PIXEL_BYTES", "MiB"),
    ("Resized images of all tenants", "daemon.accounting.ledger.MAX_TOTAL_PIXEL_BYTES", "GiB"),
    ("Time for a body to arrive", "daemon.http.body.UPLOAD_SECONDS", "s"),
    ("Nesting of JSON", "daemon.fields.json_body.MAX_DEPTH", "deep"),
    ("Bodies of one tenant's calls that have not ended", "daemon.accounting.ledger.MAX_TENANT_BYTES", "MiB"),
    ("Bodies of all tenants", "daemon.accounting.ledger.MAX_TOTAL_BYTES", "GiB"),
    ("Text to tokenise", "daemon.preprocessing.prompts.MAX_CHARACTERS", "characters"),
    ("Texts among one prompt's token ids", "daemon.preprocessing.prompts.MAX_TEXT_PARTS", ""),
    ("`n`", "daemon.dialects.shared_fields.MAX_CHOICES", ""),
    ("Answers or embeddings in one call", "daemon.fields.prompts.MAX_ANSWERS", ""),
    ("`rank_fields`", "daemon.dialects.rerank.MAX_RANK_FIELDS", ""),
    (
        "Numbers in the reply to one call with the pooling `none`",
        "daemon.generation.embeddings.MAX_UNPOOLED_VALUES",
        "",
    ),
    ("Choices to score", "daemon.dialects.choice_scores.MAX_SCORED_CHOICES", ""),
    ("Alternatives in logprobs", "workers.protocol.requests.MAX_LOGPROBS", ""),
    ("Stop strings", "daemon.dialects.shared_fields.MAX_STOPS", ""),
    ("`logit_bias`", "daemon.fields.logit_bias.MAX_BIASES", "entries"),
    ("Messages, or items of a response's whole conversation", "daemon.dialects.openai.messages.MAX_MESSAGES", ""),
    ("Tools", "daemon.chat.tools.MAX_TOOLS", ""),
    ("A grammar's text", "daemon.fields.constraints.MAX_GRAMMAR_CHARACTERS", "characters"),
    ("Rules and groups within each other", "workers.constraints.gbnf.lark.MAX_DEPTH", ""),
    ("A repeat's bounds", "workers.constraints.gbnf.parser.MAX_REPEATS", ""),
    ("Moves of a request without progress", "daemon.routing.failover.MAX_FRUITLESS_MOVES", ""),
    ("A line of a batch", "daemon.batches.input_file.MAX_LINE_CHARACTERS", "characters"),
    ("A batch's window of lines that are sorted together", "daemon.batches.run.WINDOW_LINES", "lines"),
    ("Models in one daemon", "daemon.settings.catalogue.MAX_MODELS", ""),
    ("A model's name", "daemon.settings.catalogue.MAX_MODEL_NAME_CHARACTERS", "characters"),
    ("Names that a 404 lists", "daemon.registry.names.MAX_LISTED_NAMES", ""),
    ("A tenant's name", "daemon.tenants.key_file.MAX_NAME_CHARACTERS", "characters"),
]
UNIT_BYTES = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


@pytest.mark.parametrize(("what", "constant", "unit"), LIMITS, ids=[what for what, _, _ in LIMITS])
def test_a_limit_has_one_row_with_the_codes_value(what: str, constant: str, unit: str) -> None:
    module, _, name = constant.rpartition(".")
    value = getattr(import_module(f"treadle.{module}"), name) / UNIT_BYTES.get(unit, 1)
    expected_words = f"{value:,.0f} {unit}".split()
    (stated,) = [row["Limit"] for row in table_rows(section("limits.md")) if row["What"] == what]
    assert [word.rstrip(",.") for word in stated.split()[: len(expected_words)]] == expected_words
