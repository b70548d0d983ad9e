import pytest

from tests.support.models import write_tiny_model
from treadle.workers.files.gguf.overrides import open_gguf_with_overrides, parse_overrides, unused_override_warnings
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import InputError, ModelError


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("overrides") / "tiny.gguf")


def test_overrides_are_repeated_or_separated_by_commas_and_the_last_counts():
    texts = ["a.b=int:1,c=bool:false", "d=str:one, two:3,e=float:1e-5", "a.b=int:-2"]
    assert dict(parse_overrides(texts)) == {"a.b": -2, "c": False, "d": "one, two:3", "e": 1e-5}


@pytest.mark.parametrize("text", ["", "a", "a=1", "a=list:1", "a=int:1.5", "a=float:nan", "a=bool:2", "a=str:\udc80"])
def test_a_malformed_override_is_refused(text):
    with pytest.raises(InputError):
        parse_overrides([text])


@pytest.mark.parametrize(
    "text", ["llama.block_count=str:2", "llama.block_count=bool:true", "tokenizer.ggml.tokens=str:a"]
)
def test_an_override_of_another_type_is_refused_by_name(path, text):
    with pytest.raises(ModelError, match=text.partition("=")[0]):
        open_gguf_with_overrides(path, parse_overrides([text]))


def test_overrides_change_the_model_and_those_that_do_not_are_named(path):
    texts = ["llama.context_length=int:64,llama.rope.freq_base=int:500,llama.block_count=int:2,llama.blok_count=int:1"]
    file = open_gguf_with_overrides(path, parse_overrides(texts))
    spec = ModelSpec.from_file(file)
    assert (spec.context_tokens, spec.rope.freq_base) == (64, 500)
    same, misspelt = unused_override_warnings(file)
    assert "llama.block_count has no effect: the file already" in same
    assert misspelt.endswith("Did you mean llama.block_count?")
