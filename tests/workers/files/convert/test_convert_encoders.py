"""What an encoder's checkpoint says is kept, or is refused by name."""

import json

import pytest

from tests.support.architectures import converted
from tests.support.checkpoints import write_checkpoint, write_json
from tests.support.encoders import MAX_TOKENS, write_encoder
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.memory.planner import check_context_flags
from treadle.workers.models.description import describe_model
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import ModelError, TreadleError


def test_the_context_is_max_seq_length_and_a_flag_raises_it_as_far_as_the_positions(tmp_path):
    path = converted(write_encoder(tmp_path / "model", "xlm-roberta", pooling="cls"))
    file = open_gguf(path)
    assert file.integer("bert.pooling_type") == 2
    assert [ModelSpec.from_file(file, None, tokens).context_tokens for tokens in (0, 60)] == [MAX_TOKENS, 60]
    with pytest.raises(TreadleError, match="more than the limit of 64"):
        check_context_flags(WorkerConfig("", request_tokens=65), ModelSpec.from_file(file, None, 65))
    description = describe_model(path)
    assert (description["servable"], description["context_tokens"]) == (True, MAX_TOKENS)
    assert (description["is_encoder"], description["pooling"], description["rope"]["freq_base"]) == (True, "cls", None)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"pooling": "max"}, "max"),
        ({"reranks": True, "id2label": {"0": "bad", "1": "good"}}, "2 labels"),
        ({"model_type": "nomic_bert", "moe_every_n_layers": 2}, "moe_every_n_layers"),
    ],
)
def test_a_setting_that_would_change_a_vector_is_refused_by_name(tmp_path, settings, words):
    with pytest.raises(ModelError, match=words):
        converted(write_encoder(tmp_path / "model", **settings))


def test_a_dense_module_is_refused_by_name(tmp_path):
    folder = write_encoder(tmp_path / "model")
    write_json(folder / "modules.json", [{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}])
    with pytest.raises(ModelError, match="the module 'Dense'"):
        converted(folder)


def test_do_lower_case_is_taken_only_where_the_tokenizer_lowers_the_case_itself(tmp_path):
    for model_type in ("bert", "xlm-roberta"):
        write_json(
            write_encoder(tmp_path / model_type, model_type) / "sentence_bert_config.json", {"do_lower_case": True}
        )
    assert open_gguf(converted(tmp_path / "bert")).flag("tokenizer.ggml.normalizer.lowercase")
    with pytest.raises(ModelError, match="do_lower_case"):
        converted(tmp_path / "xlm-roberta")


def test_a_decoder_that_scores_by_logits_is_a_reranker_only_if_it_asks_and_answers_as_qwen3_does(tmp_path):
    write_checkpoint(tmp_path)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"yes": 386, "no": 387}
    write_json(tmp_path / "tokenizer.json", tokenizer)
    write_json(tmp_path / "modules.json", [{"path": "1_LogitScore", "type": "sentence_transformers.LogitScore"}])
    (tmp_path / "1_LogitScore").mkdir()
    write_json(tmp_path / "1_LogitScore" / "config.json", {"true_token_id": 386, "false_token_id": 387})
    with pytest.raises(ModelError, match="the module 'LogitScore'"):
        converted(tmp_path)
    task = "Judge whether the Document meets the requirements based on the Query and the Instruct provided."
    (tmp_path / "chat_template.jinja").write_text(task)
    assert open_gguf(converted(tmp_path)).integer("llama.pooling_type") == 4
