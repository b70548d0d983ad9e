"""Every spelling of every request field, with values that suit it. Add a new field here."""

from typing import Any

from benchmarks.behaviour.bodies import GRAMMAR, REGEX, SCHEMA, TOOL_MESSAGES, TOOLS, USER_MESSAGE

# The spellings of one setting, and two values for it: one that asks for something, and another, often one that is off.
SYNONYMS: dict[str, tuple[Any, Any]] = {
    "max_tokens max_completion_tokens n_predict max_new_tokens num_predict max_length": (3, -1),
    "stop stopping_strings stop_sequence": (["a"], ["b", "a"]),
    "n n_cmpl": (2, 1),
    "seed sampler_seed": (5, 6),
    "top_n_sigma nsigma": (0.5, 0),
    "typical_p typical": (0.3, 1),
    "tfs_z tfs": (0.3, 1),
    "mirostat mirostat_mode": (2, 0),
    "repeat_penalty repetition_penalty rep_pen": (1.9, 1),
    "repeat_last_n rep_pen_range repetition_penalty_range": (3, 0),
    "cfg_scale guidance_scale": (2, 1),
    "ignore_eos ban_eos_token use_default_badwordsids": (True, False),
    "banned_strings banned_tokens bad_words": (["a"], ["e"]),
    "logprobs n_probs top_logprobs": (2, 0),
    "grammar guided_grammar": (GRAMMAR, ""),
    "json_schema guided_json": (SCHEMA, {"type": "integer"}),
    "regex guided_regex": (REGEX, "a+"),
    "render_special skip_special_tokens": (True, False),
    "add_generation_prompt continue_final_message": (True, False),
}
# Numbers, by their bounds. Each bound is tried, with the values on either side of it.
BOUNDED: dict[str, tuple[float, ...]] = {
    "top_p min_p xtc_probability xtc_threshold adaptive_target adaptive_decay": (0.0, 1.0),
    "dynatemp_exponent smoothing_factor smoothing_curve mirostat_tau mirostat_eta": (0.0, 1e3),
    "dry_multiplier dry_base cfg_scale guidance_scale": (0.0, 1e3),
    "repeat_penalty repetition_penalty rep_pen": (1e-3, 1e3),
    "presence_penalty frequency_penalty": (-1e3, 1e3),
    "temperature dynatemp_range top_a rep_pen_slope top_n_sigma nsigma typical_p typical tfs_z tfs": (0.0,),
    "top_k min_keep dry_allowed_length dry_penalty_last_n n_keep n_discard max_context_length": (-1, 2**31 - 1),
    "repeat_last_n rep_pen_range repetition_penalty_range": (-1, 2**31 - 1),
    "mirostat mirostat_mode": (2,),
    "seed sampler_seed": (-(2**63), 2**32 - 1, 2**64 - 1),
    "max_tokens n_predict max_length": (-2, 2**63),
    "n n_cmpl": (8, 128),
    "logprobs n_probs top_logprobs": (128,),
    "dimensions": (64,),
    "drain_timeout": (0.0, 86_400.0),
    "parallel head_dim": (4, 4096),
    "batch_size": (65_536,),
    "trained_ctx": (16,),
}
# Values with a shape or a meaning of their own, good and bad.
SPECIAL_VALUES: dict[str, list[Any]] = {
    "prompt input content": [
        [5, 6], [[5], [6]], ["a", 5], [["a", 5], "b"], [[]], [""], [9999], [-1], [True], [1.0], "<|im_end|>",
        {"prompt_string": "a"},
    ],
    "messages": [
        TOOL_MESSAGES, [USER_MESSAGE] * 16385, [{}], [None], USER_MESSAGE, [{"role": "assistant"}],
        [USER_MESSAGE, {"role": "assistant", "content": ""}], [USER_MESSAGE, {"role": "tool"}],
    ],
    "stop stop_sequence": [["a"] * 256, ["a"] * 257, "a" * 1024, "a" * 1025, ["", "a", "a"], [None], "<|im_end|>"],
    "banned_strings bad_words": [["a"] * 4096, ["a"] * 4097, "a" * 256, "a" * 257, ["<|im_end|>"]],
    "dry_sequence_breakers": ['["a", "b"]', "[]", '["a"', ["a"] * 128, ["a"] * 129, "a" * 64, "a" * 65],
    "genkey": ["a" * 256, "a" * 257],
    "cache_salt": ["a" * 1024, "a" * 1025],
    "logit_bias": [
        {"68": 100}, {"68": "50"}, {"68": False}, {"68": True}, {"68": None}, {"A": 500}, {"9999": 1}, {"-1": 1},
        [[68, 9], [68, 9]], [["68", 9]], [[68.0, 9]], [[68]], [["a" * 257, 1]], [[68, 1]] * 4097,
        [[token, False] for token in range(384)],
    ],
    "custom_token_bans": ["5,6, 7", "5;6", "9999"],
    "stop_token_ids allowed_token_ids tokens ids": [[68], [9999], [-1], [1.0], [True], ["5"], [5] * 256, [5] * 257],
    "samplers": [
        ["temperature", "top_k"], "top_k;temp", "kt", "top-p", ["top_k"] * 2, ["top_k"] * 3, ["mirostat", "tfs"],
        ["repetition_penalty", "presence_penalty"], [""],
    ],
    "sampler_order": [[6, 0, 5], [7], ["5"], [5.0], [0, 0, 0]],
    "grammar guided_grammar": [GRAMMAR, " ", '{"type": "integer"}', "{", "root ::= missing"],
    "json_schema guided_json": [SCHEMA, '{"type": "integer"}', "{", {"type": "nothing"}],
    "regex guided_regex": [REGEX, "("],
    "response_format": [
        {"type": "text"}, {"type": "json_object"}, {"type": "json_object", "schema": SCHEMA}, {"type": "json_schema"},
        {"type": "json_schema", "json_schema": {"schema": SCHEMA, "strict": True}}, {"type": "xml"}, {"type": None},
        {"type": "json_schema", "json_schema": {"schema": SCHEMA, "strict": "x"}},
    ],
    "structured_outputs": [
        {"json": SCHEMA}, {"regex": REGEX}, {"choice": ["a"]}, {"grammar": GRAMMAR}, {"json_object": True},
        {"regex": "a", "choice": ["a"]}, {"regex": None, "json_object": False, "disable_fallback": True},
    ],
    "tools": [TOOLS, TOOLS[:1] * 2, TOOLS[:1] * 513, [{}]],
    "tool_choice function_call": [
        "auto", "none", "required", "any", {"function": {"name": "switch"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}},
    ],
    "chat_template_kwargs": [{"mood": "calm"}, {"enable_thinking": False}, {"messages": []}],
    "reasoning_effort": ["none", "high"],
    "reasoning_format": ["auto", "none", "deepseek", "deepseek-legacy"],
    "stream_options": [{"include_usage": True}, {"include_usage": "x"}],
    "response_fields": [["content", "generation_settings/top_k", "nothing"]],
    "modalities": [["text"], ["text", "audio"]],
    "verbosity": ["medium", "low"],
    "pooling": ["mean", "last", "cls"],
    "encoding_format": ["float", "base64"],
    "rope_scaling": ["none", "linear", "yarn", "a" * 257],
    "cache_type_k cache_type_v": ["q8_0", "Q8_0", "q4_0"],
    "gpu_layers": ["all", "auto"],
    "tensor_split": ["1,2", "0,0"],
    "gpu_reserve gpu_memory": ["1GiB", "500MB", "1GiB,2GiB", ",".join(["1GiB"] * 17)],
    "role": ["system", "developer", "assistant", "tool", "function"],
    "type": ["function", "text", "refusal", "image_url"],
    "arguments": ['{"a": 1}', "{", " ", "[1]"],
    "parameters": [{"type": "string"}, SCHEMA],
}  # fmt: skip
_OTHER_GENERATION_FIELDS = """
    model stream cache_prompt post_sampling_probs negative_prompt guided_choice echo return_tokens return_progress
    post_mask_probs
    timings_per_token memory singleline trim_stop include_reasoning parallel_tool_calls grammar_retain_state
    prompt messages genkey cache_salt logit_bias custom_token_bans stop_token_ids allowed_token_ids samplers
    sampler_order dry_sequence_breakers response_format structured_outputs tools tool_choice chat_template_kwargs
    reasoning_effort reasoning_format stream_options response_fields

    temperature dynatemp_range dynatemp_exponent smoothing_factor smoothing_curve top_k top_p min_p top_a min_keep
    xtc_probability xtc_threshold mirostat_tau mirostat_eta adaptive_target adaptive_decay rep_pen_slope
    presence_penalty frequency_penalty dry_multiplier dry_base dry_allowed_length dry_penalty_last_n n_keep n_discard
    max_context_length
"""
# Other servers' fields, which are refused unless their value switches them off.
_UNSUPPORTED_FIELDS = """
    best_of functions function_call suffix modalities audio verbosity web_search_options grammar_lazy preserved_tokens
    generation_prompt chat_parser parse_tool_calls thinking_budget_tokens reasoning_budget_tokens reasoning_control
    image_data lora n_indent t_max_predict_ms bypass_eos images adapter replace_instruct_placeholders
    add_special_tokens chat_template documents prompt_logprobs logprob_token_ids return_token_ids
    return_tokens_as_token_ids min_tokens thinking_token_budget use_beam_search include_stop_str_in_output
    truncate_prompt_tokens structural_tag guided_whitespace_pattern repetition_detection logits_processors vllm_xargs
    prompt_embeds epsilon_cutoff eta_cutoff no_repeat_ngram_size encoder_repetition_penalty
"""
GENERATION_FIELDS = sorted({*" ".join(SYNONYMS).split(), *_OTHER_GENERATION_FIELDS.split()})
UNSUPPORTED_FIELDS = _UNSUPPORTED_FIELDS.split()
# Other servers' fields that change no answer, and one that no server has.
IGNORED_FIELDS = """
    user safety_identifier metadata store service_tier prediction prompt_cache_key prompt_cache_retention id_slot
    n_cache_reuse backend_sampling sse_ping_interval t_max_prompt_ms verbose grammar_triggers reasoning_budget_message
    quiet request_id priority guided_decoding_backend kv_transfer_params spaces_between_special_tokens length_penalty
    mm_processor_kwargs no_such_field
"""
