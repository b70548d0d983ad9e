"""/openapi.json, and what lm-evaluation-harness asks of a server's tokenizer."""

import re

import jsonschema
import pytest


@pytest.fixture(scope="module")
def document(tiny_server):
    return tiny_server.get("/openapi.json").json


def faults_in(document, path, body):
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    return [error.json_path for error in validator.iter_errors(body)]


def test_every_schema_is_valid_and_every_reference_leads_to_one(document):
    schemas = document["components"]["schemas"]
    for schema in schemas.values():
        jsonschema.Draft202012Validator.check_schema(schema)
    assert set(re.findall(r"#/components/schemas/([\w.-]+)", str(document))) == set(schemas)


@pytest.mark.parametrize(
    ("path", "body", "fault"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}, {"top_p": "x"}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 1, "stop": ["b"]}, {"stop": 3}),
        ("/v1/embeddings", {"input": ["a"]}, {"dimensions": []}),
        ("/tokenize", {"content": "a"}, {"with_pieces": 7}),
    ],
)
def test_a_schema_takes_and_refuses_what_its_route_does(tiny_server, document, path, body, fault):
    assert (tiny_server.post(path, body).status, faults_in(document, path, body)) == (200, [])
    assert tiny_server.post(path, body | fault).status == 400
    assert faults_in(document, path, body | fault) == [f"$.{name}" for name in fault]


def test_a_harness_can_do_without_a_tokenizer_of_its_own(tiny_server):
    info, props = tiny_server.get("/tokenizer_info").json, tiny_server.get("/props").json
    assert all(info[name] == props[name] for name in ("eos_token", "chat_template"))
    tokens = tiny_server.ask("/tokenize", {"prompt": "a cat", "add_special_tokens": False})["tokens"]
    assert tokens == tiny_server.ask("/tokenize", {"content": "a cat"})["tokens"]
    assert tiny_server.ask("/detokenize", {"tokens": tokens})["prompt"].strip() == "a cat"
