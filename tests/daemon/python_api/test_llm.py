"""`treadle.LLM` and its async twin, beside a server of the same model."""

import asyncio
import base64
import gc
import math
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import psutil
import pytest
from PIL import Image
from pydantic import BaseModel

import treadle
from tests.support.adapters import random_pairs, write_gguf_adapter
from tests.support.architectures import CONFIGS, converted, write_without_torch
from tests.support.encoders import write_encoder
from tests.support.models import write_tiny_model
from tests.support.server import eventually, serving
from tests.support.vision import file_of, image_part, noise, write_idefics3
from treadle.daemon.python_api.keywords import read_keywords
from treadle.workers.models.transformer import Transformer
from treadle.workers.protocol.errors import InputError

SAMPLED = {"max_tokens": 12, "seed": 5, "temperature": 1.2, "ignore_eos": True}
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}
CHAT = [{"role": "user", "content": "Say something"}]


class Verdict(BaseModel):
    mood: Literal["glad", "sad"]
    is_sure: bool


@pytest.fixture(scope="module")
def llm(tiny_file):
    with treadle.LLM(tiny_file, parallel=2, threads=1, embeddings=True, max_queue=2, progress=False) as llm:
        yield llm


def entries(logprobs):
    return [(token.id, token.logprob, [(other.id, other.logprob) for other in token.top]) for token in logprobs]


def http_entries(choice):
    return [
        (token["id"], token["logprob"], [(other["id"], other["logprob"]) for other in token["top_logprobs"]])
        for token in choice["logprobs"]["content"]
    ]


def test_importing_treadle_imports_nothing_else():
    code = "import sys; before = set(sys.modules); import treadle; print(*set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["treadle"]


def test_more_prompts_than_the_queue_holds_get_the_bits_of_http_in_order(llm, tiny_server):
    prompts = [f"prompt {number}" for number in range(9)]
    choices = tiny_server.ask("/v1/completions", SAMPLED | {"prompt": prompts, "logprobs": 2})["choices"]
    answers = llm.generate(np.array(prompts), logprobs=2, **SAMPLED)
    assert [(answer.text, entries(answer.logprobs)) for answer in answers] == [
        (choice["text"], http_entries(choice)) for choice in choices
    ]
    assert {(answer.finish_reason, answer.completion_tokens) for answer in answers} == {("length", 12)}


def test_a_chat_has_the_bits_of_http_whole_and_streamed(llm, tiny_server):
    fields = SAMPLED | {"logprobs": True, "top_logprobs": 3, "n": 2}
    choices = tiny_server.ask("/v1/chat/completions", fields | {"messages": CHAT})["choices"]
    chunks = list(llm.stream_chat(CHAT, **fields))
    for answer, choice in zip(llm.chat(CHAT, **fields), choices, strict=True):
        assert (answer.message, entries(answer.logprobs)) == (choice["message"], http_entries(choice))
        own_chunks = [chunk for chunk in chunks if chunk.index == answer.index]
        assert "".join(chunk.text for chunk in own_chunks) == answer.text
        assert [token for chunk in own_chunks for token in chunk.logprobs] == answer.logprobs
        assert own_chunks[-1].finish_reason == "length"


def test_embeddings_have_the_bits_of_http(llm, tiny_server):
    texts = [f"text {number}" for number in range(70)]
    data = tiny_server.ask("/v1/embeddings", {"input": texts, "encoding_format": "base64"})["data"]
    assert llm.embed(texts).tobytes() == b"".join(base64.b64decode(item["embedding"]) for item in data)
    assert llm.embed("one", dimensions=8).shape == (1, 8)


@pytest.mark.tier2
def test_reranking_has_the_scores_of_http(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    folder = write_encoder(tmp_path / "reranker", reranks=True)
    documents = ["a cat", "the dog", "rain"]
    with serving("-m", folder, "--in-process") as server, treadle.LLM(folder) as reranker:
        results = server.ask("/v1/rerank", {"query": "pets", "documents": documents, "top_n": 2})["results"]
        assert reranker.rerank("pets", documents, top_n=2) == [
            treadle.RankedDocument(item["index"], documents[item["index"]], item["relevance_score"]) for item in results
        ]


def test_token_ids_are_one_prompt_and_no_prompts_get_no_answers(llm):
    assert [answer.prompt_tokens for answer in llm.generate([5, 6, 7], max_tokens=1)] == [3]
    assert [answer.prompt_tokens for answer in llm.generate([[5, 6], [7]], max_tokens=1)] == [2, 1]
    assert llm.generate([]) == llm.chat([]) == []


def test_a_pydantic_class_shapes_the_answer_and_a_cut_answer_says_why_it_has_no_instance(llm):
    answers = llm.chat([CHAT, CHAT], format=Verdict, seed=1, max_tokens=400)
    assert [answer.parsed for answer in answers] == [Verdict.model_validate_json(answers[0].text)] * 2
    [cut] = llm.chat(CHAT, format=Verdict, max_tokens=2)
    assert (cut.parsed, cut.finish_reason) == (None, "length")
    assert "Invalid JSON" in cut.parse_error


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"temprature": 1}, "Did you mean temperature"),
        ({"stream": True}, "stream is not a keyword"),
        ({"top_p": "high"}, "top_p must be"),
        ({"temperature": float("nan")}, "not finite"),
        ({"stop": object()}, "type object"),
        ({"format": {"type": "object"}}, "Pydantic class"),
    ],
)
def test_a_bad_keyword_is_named(llm, fields, complaint):
    with pytest.raises(treadle.InputError, match=complaint):
        llm.generate("one", **fields)
    with pytest.raises(treadle.InputError, match=complaint):
        list(llm.stream("one", **fields))


def test_a_bad_prompt_is_named_by_its_index_and_cancels_the_others(llm):
    with pytest.raises(treadle.InputError, match="index 2, of 3"):
        llm.generate(["one", "two", [10**6]], **ENDLESS)
    assert len(llm.generate(["one", "two"], max_tokens=1)) == 2


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"ctx_sise": 1}, "Did you mean ctx-size"),
        ({"parallel": -7}, "parallel in treadle.LLM"),
        ({"port": 80}, "port in treadle.LLM has no use"),
        ({"ray_address": "auto"}, "treadle batch"),
        ({}, "missing.gguf does not exist"),
    ],
)
def test_a_bad_setting_or_model_is_named(settings, complaint):
    with pytest.raises(treadle.TreadleError, match=complaint):
        treadle.LLM("models/missing.gguf", **settings)


def test_a_name_is_the_hubs_unless_it_could_be_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert read_keywords("owner/repo:Q8_0", {})[0].hf_repo == "owner/repo:Q8_0"
    for path in ("models/folder", "owner/file.gguf", "./owner/repo"):
        assert read_keywords(path, {})[0].hf_repo is None


def test_abandoned_streams_free_their_slots(llm):
    for _ in range(5):
        stream = llm.stream("one", **ENDLESS)
        next(stream)
        stream.close()
    assert llm.generate("one", **SAMPLED)[0].completion_tokens == 12


async def test_it_works_inside_a_running_event_loop_and_from_many_threads(llm):
    [expected] = llm.generate("one", **SAMPLED)
    with ThreadPoolExecutor(8) as threads:
        texts = set(threads.map(lambda _: llm.generate("one", **SAMPLED)[0].text, range(16)))
    assert texts == {expected.text}


async def test_the_async_twin_gives_the_same_and_can_be_cancelled(llm, tiny_file):
    async with treadle.AsyncLLM(tiny_file, parallel=1, threads=1, embeddings=True, progress=False) as twin:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(twin.generate(["one"] * 50, **ENDLESS), 0.05)
        [text], [chat] = await asyncio.gather(twin.generate("one", **SAMPLED), twin.chat(CHAT, **SAMPLED))
        assert (text.text, chat.text) == (llm.generate("one", **SAMPLED)[0].text, llm.chat(CHAT, **SAMPLED)[0].text)
        assert "".join([chunk.text async for chunk in twin.stream("one", **SAMPLED)]) == text.text
        assert np.array_equal(await twin.embed("one"), llm.embed("one"))


@pytest.mark.tier2
def test_it_opens_no_port_and_closing_ends_its_calls_threads_and_processes(tiny_file):
    process = psutil.Process()

    def ports():
        return {connection.laddr for connection in process.net_connections("inet")}

    children, threads, ports_before = set(process.children()), set(threading.enumerate()), ports()
    with treadle.LLM(tiny_file, threads=1, progress=False) as llm:
        llm.chat(CHAT, format=Verdict, max_tokens=2)
        assert len(set(process.children()) - children) == 2  # the sandboxes of the template and of grammars
        assert ports() <= ports_before
        stream = llm.stream("one", **ENDLESS)
        next(stream)
    assert set(process.children()) <= children
    eventually(lambda: set(threading.enumerate()) <= threads, 10)
    with pytest.raises(treadle.TreadleError, match="closed"):
        list(stream)
    with pytest.raises(treadle.TreadleError, match="closed"):
        llm.generate("one")


@pytest.mark.tier2
def test_closing_lets_go_of_the_weights_at_once(tiny_file):
    def loaded_models():
        gc.unfreeze()
        return sum(type(thing) is Transformer for thing in gc.get_objects())

    before = loaded_models()
    with treadle.LLM(tiny_file, threads=1, progress=False) as llm:
        llm.generate("one", regex="[a-z]{3}")
    assert loaded_models() <= before


def test_pickling_says_what_to_do_instead(llm):
    with pytest.raises(TypeError, match="make one in the process"):
        pickle.dumps(llm)


@pytest.mark.tier2
def test_a_program_that_never_closes_it_shows_a_bar_and_exits_cleanly(tiny_file):
    code = f"""if True:
        import psutil, treadle
        llm = treadle.LLM({str(tiny_file)!r})
        llm.chat([{CHAT}] * 3, max_tokens=2)
        stream = llm.stream("one", **{ENDLESS})
        next(stream)
        print(*[child.pid for child in psutil.Process().children()])
    """
    terminal = os.environ | {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=terminal, timeout=60)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
    assert "3/3" in result.stderr
    assert [psutil.pid_exists(int(pid)) for pid in result.stdout.split()] == [False]


def test_labels_have_the_bits_of_http_for_texts_and_chats(llm, tiny_server):
    choices = ["yes", "no", "so"]
    results = llm.classify(["Is it?", CHAT], choices)
    assert llm.classify(CHAT, choices) == results[1:]
    for result, body in zip(results, [{"prompt": "Is it?"}, {"messages": CHAT}], strict=True):
        data = tiny_server.ask("/v1/choices", body | {"choices": choices})["data"]
        assert result.logprobs == {item["text"]: item["logprob"] for item in data}
        assert (result.confidence, result.label) == max((item["probability"], item["text"]) for item in data)


@pytest.mark.tier2
def test_a_path_bytes_or_a_pillow_image_is_seen_as_over_http(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    checkpoint = write_idefics3(tmp_path / "seer")
    picture = noise(40, 40)
    (tmp_path / "picture.png").write_bytes(file_of(picture))
    fields = SAMPLED | {"logprobs": True}
    messages = [{"role": "user", "content": [image_part(file_of(picture)), {"type": "text", "text": "What?"}]}]
    with serving("-m", checkpoint, "--in-process") as server, treadle.LLM(checkpoint, progress=False) as seer:
        [choice] = server.ask("/v1/chat/completions", fields | {"messages": messages})["choices"]
        images = [tmp_path / "picture.png", file_of(picture), picture, noise(40, 40, seed=1)]
        chats = [[{"role": "user", "content": "What?", "images": [image]}] for image in images]
        answers = seer.chat(chats, **fields)
        assert [entries(answer.logprobs) == http_entries(choice) for answer in answers] == [True, True, True, False]

        sideways = picture.transpose(Image.Transpose.ROTATE_90)
        sideways.getexif()[0x0112] = 6
        [turned] = seer.chat([{"role": "user", "content": "What?", "images": [sideways]}], **fields)
        assert entries(turned.logprobs) == http_entries(choice)
        with pytest.raises(InputError, match="goes in a message's `images`"):
            seer.chat([{"role": "user", "content": picture}])

        [first_token] = seer.chat(chats[0], regex="[a-z]", max_tokens=1, logprobs=True)[0].logprobs
        assert seer.classify(chats[0], [first_token.text, "?"])[0].logprobs[first_token.text] == first_token.logprob


@pytest.mark.tier2
def test_the_model_keyword_chooses_among_a_folders_models(tmp_path):
    paths = {name: write_tiny_model(tmp_path / f"{name}.gguf", seed=seed) for seed, name in enumerate("ab")}
    with treadle.LLM(models_dir=tmp_path, threads=1, progress=False) as several:
        for name, path in paths.items():
            with treadle.LLM(path, threads=1, progress=False) as alone:
                assert several.generate("one", model=name, logprobs=0, **SAMPLED) == alone.generate(
                    "one", logprobs=0, **SAMPLED
                )
        with pytest.raises(treadle.InputError, match="The models are: a, b"):
            several.generate("one", model="c")


@pytest.mark.tier2
def test_the_model_keyword_may_name_an_adapter(llm, tiny_file, tmp_path):
    adapter = write_gguf_adapter(tmp_path / "tuned.gguf", random_pairs(tiny_file, seed=1))
    fields = SAMPLED | {"logprobs": 0}
    with treadle.LLM(tiny_file, lora_modules=[f"tuned={adapter}"], progress=False) as tunable:
        [by_name] = tunable.generate("one", model="tuned", **fields)
        [by_id] = tunable.generate("one", lora=[{"id": 0, "scale": 1}], **fields)
    assert by_name.logprobs == by_id.logprobs != llm.generate("one", **fields)[0].logprobs


@pytest.mark.tier2
def test_a_recurrent_model_scores_choices_as_echoes_do_and_keeps_the_prompts_state(tmp_path):
    write_without_torch(tmp_path, CONFIGS["lfm2"])
    prompt = list(range(10, 110))
    with treadle.LLM(converted(tmp_path), progress=False) as recurrent:
        [result] = recurrent.classify(prompt, list("abcd"))
        [after] = recurrent.generate([*prompt, 5], max_tokens=1)
        for choice, logprob in result.logprobs.items():
            [echo] = recurrent.generate([*prompt, choice], echo=True, logprobs=0, max_tokens=0)
            assert logprob == math.fsum(echo.reply["choices"][0]["logprobs"]["token_logprobs"][len(prompt) :])
    assert after.cached_tokens == 96
