"""Work on a prompt is done once, and none is spent on a prompt that its size rules out."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest

from treadle.daemon.chat.messages import ChatMessage, ToolCall
from treadle.daemon.chat.prompt import ChatPrompt, chat_input, encode_chat
from treadle.daemon.chat.tools import Tool
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.sampling import SamplingOverrides
from treadle.daemon.generation.builder import RequestBuilder
from treadle.daemon.generation.request import GenerationRequest, TextPrompts
from treadle.daemon.preprocessing.prompts import decode_tokens, encode_embedding_input, encode_parts, encode_prompt
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.preprocessing.token_cache import TokenCache
from treadle.daemon.settings.request_defaults import RequestDefaults
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.models.spec import ModelSpec
from treadle.workers.text.tokenizer import Tokenizer

MEGABYTE = "a" * 1_000_000
A, B, BOS, EOS = 3 + ord("a"), 3 + ord("b"), 1, 2


@pytest.fixture(scope="module")
def model(tiny_file):
    file = open_gguf(tiny_file)
    return ServedModel.load(file, ModelSpec.from_file(file), ("tiny",))


@pytest.fixture
def tokenised(model, monkeypatch):
    """The texts that the model's tokenizer has been given."""
    texts = []
    encode_parts = model.tokenizer.encode_parts

    def record(parts, **options):
        texts.extend(parts)
        return encode_parts(parts, **options)

    monkeypatch.setattr(model.tokenizer, "encode_parts", record)
    return texts


def test_a_chats_texts_are_tokenised_once_within_a_scope_and_anew_in_any_other(model, monkeypatch):
    parts = ["Hello world", "<|im_end|>", "The old lighthouse"]
    expected = model.tokenizer.encode_parts(parts, add_special=True)
    encode_plain, texts = model.tokenizer.encode_plain, []
    monkeypatch.setattr(model.tokenizer, "encode_plain", lambda *given: texts.append(given) or encode_plain(*given))
    cache, counts = TokenCache(model.tokenizer), []
    for tenant, scope in [("a", "a"), ("a", "a"), ("a", "salted"), ("b", "a"), ("a", None)]:
        assert cache.encoder(tenant, scope)(parts) == expected
        counts.append(len(texts))
    assert counts == [2, 2, 4, 6, 8]


def build(model, request):
    pool = SimpleNamespace(peak_slots=16, config=SimpleNamespace(pool_tokens=1 << 20, context_shift=False))
    return (
        RequestBuilder(
            request,
            Deployment(model, pool, RequestDefaults()),
            itertools.count(),
            SimpleNamespace(cache_scope="", tenant=SimpleNamespace(name="")),
        )
        .build()
        .requests
    )


def test_one_negative_prompt_is_tokenised_once_for_all_the_prompts(model, tokenised):
    sampling = SamplingOverrides(params={"cfg_scale": 2.0}, negative_prompt="b")
    requests = build(model, GenerationRequest(TextPrompts([["a"]] * 2000), max_tokens=1, sampling=sampling))
    assert [request.negative_prompt for request in requests] == [(B,)] * 2000
    assert tokenised.count("b") == 1


@pytest.mark.parametrize("prompt", [TextPrompts([["a"]]), ChatPrompt((ChatMessage("user", "a"),))])
def test_the_limit_on_logprobs_counts_every_choice_of_one_prompt(model, prompt):
    request = GenerationRequest(prompt, choices=16, logprobs=128)
    most_tokens = 4_194_304 // (16 * 129)
    assert len(build(model, replace(request, max_tokens=most_tokens))) == 16
    for max_tokens in (most_tokens + 1, 8192, None):
        with pytest.raises(FieldError, match=r"^max_tokens could bring more than 4194304 logprobs"):
            build(model, replace(request, max_tokens=max_tokens))


def test_an_answer_of_no_stated_length_ends_at_the_limit_on_logprobs(model):
    request = GenerationRequest(TextPrompts([["a"]]), logprobs=20)
    (built,) = build(replace(model, request_tokens=262_144), request)
    assert built.max_tokens == 4_194_304 // 21


@pytest.mark.parametrize("encode", [encode_prompt, encode_embedding_input])
@pytest.mark.parametrize("parts", [[MEGABYTE], ["a", *[5] * 2_000_000]], ids=["text", "ids"])
def test_a_prompt_that_cannot_fit_is_refused_untokenised(model, tokenised, encode, parts):
    with pytest.raises(FieldError, match=r"would take at least .* exceeds the available context size"):
        encode("prompt", parts, model)
    assert tokenised == []


@pytest.mark.parametrize(
    "chat",
    [
        ChatPrompt((ChatMessage("user", "a"),), tools=(Tool("f", MEGABYTE, {}, False),)),
        ChatPrompt((ChatMessage("assistant", tool_calls=(ToolCall("f", {"text": MEGABYTE}),)),)),
    ],
    ids=["description", "arguments"],
)
def test_a_chat_that_cannot_fit_is_refused_untokenised(model, tokenised, chat):
    with pytest.raises(FieldError, match="would take at least"):
        encode_chat("messages", chat_input(chat, {}), model, TokenCache(model.tokenizer).encoder("", None))
    assert tokenised == []


def test_lists_that_need_not_fit_the_context_have_limits_of_their_own(model, tokenised):
    with pytest.raises(FieldError, match="at most 1048576 token ids"):
        encode_parts("content", [5] * 2_000_000, model, add_special=False)
    with pytest.raises(FieldError, match="at most 1048576 token ids"):
        decode_tokens("tokens", [5] * 2_000_000, model)
    with pytest.raises(FieldError, match="at most 65536 texts"):
        encode_prompt("prompt", [5, *[""] * 65_537], model)
    assert tokenised == []


@pytest.mark.parametrize(
    ("parts", "tokens"),
    [
        (["a", 5, "b"], [BOS, A, 5, B, EOS]),
        (["a", 5], [BOS, A, 5, EOS]),
        (["a", EOS], [BOS, A, EOS]),
        ([5, "b"], [5, B]),
    ],
)
def test_bos_and_eos_enclose_the_whole_of_a_prompt_that_opens_with_text(model, parts, tokens):
    flags = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.add_eos_token": True}
    adding = replace(model, tokenizer=Tokenizer(replace(model.file, metadata={**model.file.metadata, **flags})))
    assert list(encode_prompt("prompt", parts, adding)) == tokens
    assert encode_embedding_input("input", [""], adding) == (BOS, EOS)
