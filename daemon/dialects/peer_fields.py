"""The generation fields of llama-server, KoboldCpp, vLLM and OpenAI, and what Treadle does with each.

The rule: a field that would change the answer on one of those servers is honoured, or refused by name. Every generation
route starts from this table's refusals, and lifts a refusal only by reading that field itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import not_
from typing import Annotated, Any, Literal

from treadle.daemon.fields.types import integer, read_flag, read_integer, read_number, read_text, reader
from treadle.daemon.fields.unsupported import LEGACY_FUNCTIONS, UnsupportedField, as_given

FieldVerdict = Literal[
    "honoured",  # on every generation route
    "honoured on some routes",  # on the others it is refused, if the row names a feature, or else means nothing
    "refused",  # unless its value switches it off
    "changes no answer",
]
ValueReader = Callable[[Any], Any]
IsOff = Callable[[Any], bool]

read_count = reader(Annotated[int, integer(1)])


@dataclass(frozen=True, slots=True)
class PeerFields:
    """A row of the table: fields that are treated alike. `UnsupportedField` explains the last three members."""

    verdict: FieldVerdict
    names: list[str]
    feature: str = ""
    read: ValueReader = as_given
    is_off: IsOff = not_

    def refusals(self) -> list[UnsupportedField]:
        """A refusal for each name. They are not aliases: one spelling that is off must not hide another that is on."""
        if not self.feature:
            return []
        return [UnsupportedField(name, self.feature, self.read, self.is_off) for name in self.names]


def _honoured(names: str) -> PeerFields:
    return PeerFields("honoured", names.split())


def _on_some_routes(names: str, feature: str = "", read: ValueReader = as_given, is_off: IsOff = not_) -> PeerFields:
    return PeerFields("honoured on some routes", names.split(), feature, read, is_off)


def _refused(names: str, feature: str, read: ValueReader = as_given, is_off: IsOff = not_) -> PeerFields:
    return PeerFields("refused", names.split(), feature, read, is_off)


def _harmless(names: str) -> PeerFields:
    return PeerFields("changes no answer", names.split())


def _forces_no_call(choice: Any) -> bool:
    return choice in ("none", "auto", "")


def _is_true(value: bool) -> bool:
    """The `is_off` of a flag whose default is true."""
    return value


# A field stands under the first of these servers that has it.
PEER_FIELDS: dict[str, tuple[PeerFields, ...]] = {
    "OpenAI": (
        _honoured("stream max_tokens max_completion_tokens stop seed temperature top_p response_format"),
        _honoured("presence_penalty frequency_penalty logit_bias"),
        _on_some_routes("prompt messages n echo logprobs top_logprobs stream_options"),
        _on_some_routes("parallel_tool_calls reasoning_effort"),
        _on_some_routes("tools", "tool calls outside a chat"),
        _on_some_routes("tool_choice", "tool calls outside a chat", is_off=_forces_no_call),
        _refused("best_of", "the best of several answers", read_count, lambda count: count == 1),
        _refused("functions", LEGACY_FUNCTIONS),
        _refused("function_call", LEGACY_FUNCTIONS, is_off=_forces_no_call),
        _on_some_routes("suffix", "infill on this route", read_text),
        _refused("modalities", "output other than text", is_off=lambda kinds: kinds in ([], ["text"])),
        _refused("audio", "audio"),
        _refused("verbosity", "a level of detail", read_text, lambda level: level in ("", "medium")),
        _refused("web_search_options", "a web search", is_off=lambda options: options is False),
        _refused("moderation", "moderation"),
        _harmless("model user safety_identifier metadata store service_tier prediction"),
        _harmless("prompt_cache_key prompt_cache_retention prompt_cache_options"),
    ),
    "llama-server": (
        _honoured("n_predict n_keep n_discard ignore_eos cache_prompt post_sampling_probs grammar json_schema"),
        _honoured("samplers top_k min_p typical_p top_n_sigma min_keep dynatemp_range dynatemp_exponent"),
        _honoured("repeat_penalty repeat_last_n xtc_probability xtc_threshold adaptive_target adaptive_decay"),
        _honoured("dry_multiplier dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers"),
        _honoured("mirostat mirostat_tau mirostat_eta"),
        _on_some_routes("n_cmpl n_probs return_tokens return_progress timings_per_token reasoning_format"),
        _on_some_routes("response_fields", "a choice of reply fields"),
        _on_some_routes("chat_template_kwargs", "a template outside a chat"),
        _on_some_routes("continue_final_message", "messages outside a chat", read_flag),
        _on_some_routes("add_generation_prompt", "messages outside a chat", read_flag, _is_true),
        _honoured("grammar_lazy grammar_triggers preserved_tokens n_indent t_max_predict_ms"),
        _on_some_routes("thinking_budget_tokens reasoning_budget_tokens reasoning_budget_message"),
        _refused("generation_prompt chat_parser", "a parser of its own for the answer"),
        _refused("parse_tool_calls", "tool calls that are left unparsed", read_flag, _is_true),
        _refused("reasoning_control", "reasoning that can be ended from outside", read_flag),
        _refused("image_data", "images outside a prompt's multimodal_data"),
        _honoured("lora"),
        _harmless("n_cache_reuse backend_sampling sse_ping_interval t_max_prompt_ms verbose"),
    ),
    "KoboldCpp": (
        _honoured("max_length stop_sequence genkey render_special ban_eos_token use_default_badwordsids"),
        _honoured("sampler_order sampler_seed top_a typical tfs nsigma smoothing_factor smoothing_curve mirostat_mode"),
        _honoured("rep_pen rep_pen_range rep_pen_slope repetition_penalty negative_prompt guidance_scale"),
        _honoured("banned_tokens banned_strings custom_token_bans"),
        _on_some_routes("max_context_length"),
        _on_some_routes("memory", "a memory on this route", read_text),
        _on_some_routes("singleline", "a single line on this route", read_flag),
        _on_some_routes("trim_stop", "the stop string to be kept on this route", read_flag, _is_true),
        PeerFields("refused", ["grammar_retain_state"]),  # by `ConstraintFields`, and only beside a grammar
        _refused("bypass_eos", "an answer that goes on past an end token", read_flag),
        _on_some_routes("images", "images in this field on this route"),
        _refused("adapter", "a chat adapter"),
        _refused("replace_instruct_placeholders", "placeholders in the prompt", read_flag),
        _harmless("quiet"),
    ),
    "vLLM": (
        _honoured("guided_choice guided_json guided_regex guided_grammar structured_outputs"),
        _honoured("stop_token_ids bad_words allowed_token_ids skip_special_tokens cache_salt"),
        _on_some_routes("include_reasoning"),
        _refused(
            "add_special_tokens", "a prompt without the model's BOS", read_flag, _is_true
        ),  # A chat has its own refusal of this field, which accepts false.
        _refused("chat_template", "a template other than the server's", read_text),
        _refused("documents", "documents outside chat_template_kwargs"),
        _refused("prompt_logprobs", "a prompt's logprobs without echo", is_off=lambda count: count is False),
        _refused("logprob_token_ids", "the logprobs of chosen tokens"),
        _refused("return_token_ids return_tokens_as_token_ids", "token ids in the reply", read_flag),
        _refused("return_prompt_text", "the prompt's text in the reply", read_flag),
        _honoured("min_tokens"),
        _on_some_routes("thinking_token_budget"),
        _refused("use_beam_search", "beam search", read_flag),
        _refused("include_stop_str_in_output", "the stop string to be kept", read_flag),
        _refused("truncate_prompt_tokens", "a prompt that is cut to fit", read_integer),
        _refused("structural_tag", "a structural tag"),
        _refused("guided_whitespace_pattern", "a pattern for JSON's white space"),
        _refused("repetition_detection", "an answer that ends when it repeats itself"),
        _refused("logits_processors vllm_xargs", "a plug-in"),
        _refused("prompt_embeds", "a prompt of embeddings"),
        _harmless("request_id priority guided_decoding_backend kv_transfer_params spaces_between_special_tokens"),
        _harmless("session_id stream_interval ec_transfer_params routed_experts_prompt_start"),
        _harmless("return_token_offsets return_assistant_tokens_mask"),  # vLLM's generation routes ignore them too
        # These act only beside a field that is refused.
        _harmless("length_penalty truncation_side mm_processor_kwargs media_io_kwargs"),
    ),
    # No server above has these samplers, but an order may name them.
    "text-generation-webui": (
        _refused("epsilon_cutoff eta_cutoff no_repeat_ngram_size", "a sampler", read_number),
        _refused("encoder_repetition_penalty", "a sampler", read_number, lambda penalty: penalty == 1),
    ),
}
UNSUPPORTED_FIELDS = tuple(field for rows in PEER_FIELDS.values() for row in rows for field in row.refusals())

# vLLM's fields that would change an embedding, or the bytes that it is sent as.
UNSUPPORTED_EMBEDDING_FIELDS = (
    UnsupportedField("normalize", "a vector that is not normalised, without embd_normalize -1", read_flag, _is_true),
    UnsupportedField(
        "use_activation", "a vector that is not normalised, without embd_normalize -1", read_flag, _is_true
    ),
    UnsupportedField("embed_dtype", "numbers other than float32", read_text, lambda name: name == "float32"),
    UnsupportedField(
        "endianness", "bytes that are not little-endian", read_text, lambda order: order in ("native", "little")
    ),
    *(field for field in UNSUPPORTED_FIELDS if field.name in ("add_special_tokens", "truncate_prompt_tokens")),
)

# vLLM and KoboldCpp tokenise a chat's messages. Our tokenising routes take only text.
CHAT_TO_TOKENIZE = UnsupportedField("messages", "the tokens of a chat that /apply-template has not rendered")
