"""Builds the `EngineRequest`s of a `GenerationRequest`: one for each choice of each prompt."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace

from treadle.daemon.chat.answer_format import ExpectedAnswer, PreparedChat
from treadle.daemon.chat.prompt import ChatPrompt, encode_chat, encode_negative_chat, template_of, with_images
from treadle.daemon.chat.reasoning_budget import reasoning_budget
from treadle.daemon.chat.resume_points import with_resume_points
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.prompts import MAX_ANSWERS, PromptParts
from treadle.daemon.fields.unsupported import asks_for
from treadle.daemon.generation.caller import Caller
from treadle.daemon.generation.limits import build_for_each_prompt, within_logprob_limit
from treadle.daemon.generation.request import NO_LIMIT, GenerationRequest, StoryPrompt, TextPrompts, TextWithImages
from treadle.daemon.images.prompt_images import PromptImages
from treadle.daemon.preprocessing.infill import NO_INFILL_TOKENS, InfillPrompt, encode_infill
from treadle.daemon.preprocessing.prompts import check_size, checked_prompt, encode_parts, encode_prompt
from treadle.daemon.preprocessing.sampling import apply_overrides, with_seed, without_default_top_k
from treadle.daemon.preprocessing.token_lists import checked_ids, control_ids, named_controls, narrowed_mask
from treadle.daemon.preprocessing.truncation import LAST_TOKENS, encode_truncated, prompt_room
from treadle.kernels.batch import PAGE_TOKENS
from treadle.workers.kv_cache.context_shift import MAX_ANSWER_CONTEXTS, shift_rules_for
from treadle.workers.protocol.requests import EngineRequest


@dataclass(frozen=True, slots=True)
class PreparedGeneration:
    """A request that has passed every check, and is ready to be submitted."""

    source: GenerationRequest
    requests: list[EngineRequest]  # each prompt's choices in turn
    expected_answer: ExpectedAnswer | None = None  # for a chat
    is_prompt_cut: bool = False  # for an infill


class RequestBuilder:
    """Builds the engine requests of one `GenerationRequest`. It raises `InputError` if they could never be served."""

    def __init__(
        self, source: GenerationRequest, deployment: Deployment, request_ids: Iterator[int], caller: Caller
    ) -> None:
        self._source = source
        self._deployment = deployment
        self._model = deployment.model
        self._request_ids = request_ids
        self._cache_scope = source.cache.scope(caller)
        self._encoder = deployment.token_cache.encoder(caller.tenant.name, source.cache.text_scope(caller))
        self._tiles = deployment.tile_cache.source(caller.tenant.name, source.cache.text_scope(caller))
        self._grammars = deployment.grammars.scoped(self._cache_scope)
        self._built_shared: EngineRequest | None = None
        self._negative_tokens: tuple[int, ...] = ()  # of `_negative_text`, once a prompt has needed them

    def build(self) -> PreparedGeneration:
        prepared = self._build_for_prompt()
        requests = within_logprob_limit(prepared.requests, may_shorten=self._max_tokens == NO_LIMIT)
        return replace(prepared, requests=requests)

    def _build_for_prompt(self) -> PreparedGeneration:
        match self._source.prompt:
            case TextPrompts() as prompts:
                return PreparedGeneration(self._source, self._build_text(prompts))
            case TextWithImages() as text:
                return PreparedGeneration(
                    self._source, self._choices(self._fitted(self._build_image_text(text), self._max_tokens))
                )
            case StoryPrompt() as story:
                return PreparedGeneration(self._source, self._build_story(story))
            case ChatPrompt() as chat:
                return self._build_chat(chat)
            case InfillPrompt() as infill:
                return self._build_infill(infill)

    def _build_text(self, text: TextPrompts) -> list[EngineRequest]:
        if text.memory and len(text.prompts) > 1:
            raise FieldError("memory", "cannot be used with several prompts")
        if len(text.prompts) * self._source.choices > MAX_ANSWERS:
            raise FieldError("n", f"times the number of prompts may be at most {MAX_ANSWERS}")

        def build_prompt(field: str, parts: PromptParts) -> list[EngineRequest]:
            if text.memory:
                max_tokens = NO_LIMIT if self._source.max_tokens is None else self._source.max_tokens
                room = prompt_room(self._context_tokens(text.context_tokens), max_tokens)
                prompt = encode_truncated(text.memory, parts, room, self._model)
            else:
                prompt = encode_prompt(field, parts, self._model, is_answered=self._max_tokens != 0)
            request = replace(self._shared, prompt=prompt, negative_prompt=self._negative_of_text(prompt))
            return self._choices(self._fitted(request, self._max_tokens))

        return build_for_each_prompt("prompt", text.prompts, build_prompt)

    def _build_image_text(self, text: TextWithImages) -> EngineRequest:
        check_size("prompt", len(text.text), self._model, is_prompt=True)
        images = PromptImages("prompt", text.images, self._model)
        tokens = images.encode(self._encoder, self._model.tokenizer.control_pattern.split(text.text))
        return self._with_spans(replace(self._shared, prompt=checked_prompt("prompt", tokens, self._model)), images)

    def _with_spans(self, request: EngineRequest, images: PromptImages, tokens_before: int = 0) -> EngineRequest:
        if request.sampling.cfg_scale != 1:
            raise FieldError("cfg_scale", asks_for("guidance in a prompt with images"))
        return replace(request, images=images.spans(self._tiles, tokens_before))

    def _negative_of_text(self, prompt: tuple[int, ...]) -> tuple[int, ...]:
        """The negative sequence for guidance: the negative prompt alone, or if that is empty, `prompt`'s last token."""
        if self._shared.sampling.cfg_scale == 1:
            return ()
        if not self._negative_text:
            return prompt[-1:]
        if not self._negative_tokens:
            self._negative_tokens = encode_prompt("negative_prompt", [self._negative_text], self._model)
        return self._negative_tokens

    def _build_story(self, story: StoryPrompt) -> list[EngineRequest]:
        context_tokens = self._context_tokens(story.context_tokens)
        prefix = self._negative_prefix()
        if prefix:  # The two sequences share the pool, and each rounds its prompt and its answer up to a page.
            context_tokens = min(context_tokens, self._deployment.pool.config.pool_tokens // 2 - 2 * PAGE_TOKENS)
        room = prompt_room(context_tokens, self._max_tokens) - len(prefix)
        if prefix and room < LAST_TOKENS:
            raise FieldError(
                "negative_prompt", f"leaves no room for the prompt in a context of {context_tokens} tokens"
            )
        request = self._shared
        if story.images:
            markers = "".join(image.marker for image in story.images)
            request = self._build_image_text(TextWithImages(markers, story.images))
        bos_tokens = len(self._model.tokenizer.prefix_tokens) if story.images else 0  # The images' tokens have it.
        prompt = encode_truncated(story.memory, story.parts, room - len(request.prompt), self._model)
        prompt = request.prompt + prompt[bos_tokens:]

        request = replace(request, prompt=prompt)
        if prefix:
            bos = self._model.tokenizer.vocabulary.bos_id
            both_have_bos = prompt[0] == bos and prefix[0] == bos
            request = replace(request, negative_prompt=(*prefix, *(prompt[1:] if both_have_bos else prompt)))
        else:
            request = replace(request, sampling=replace(request.sampling, cfg_scale=1.0))
        tokens_left = context_tokens - max(len(prompt), len(request.negative_prompt))
        max_tokens = tokens_left if self._max_tokens == NO_LIMIT else min(self._max_tokens, tokens_left)
        return self._choices(self._fitted(request, max_tokens))

    def _negative_prefix(self) -> list[int]:
        """What goes in front of a story to make its negative sequence. It is empty if there is no guidance."""
        cfg_scale = self._source.sampling.params.get("cfg_scale", self._deployment.default_sampling.cfg_scale)
        if cfg_scale == 1 or not self._negative_text:
            return []
        return encode_parts("negative_prompt", [self._negative_text + "\n"], self._model, add_special=True)

    def _build_chat(self, prompt: ChatPrompt) -> PreparedGeneration:
        prompt, encoder, images = with_images(prompt, self._model, self._encoder)
        chat = PreparedChat(prompt, self._model, self._deployment.defaults, encoder)
        request = replace(self._shared, prompt=chat.tokens)
        if images:
            request = self._with_spans(request, images, chat.tokens_before_chat)
        if self._model.spec.needs_checkpoints:  # Full attention alone can resume anywhere.
            template = template_of(self._model, chat.input)
            request = with_resume_points(
                request,
                chat.input,
                template,
                lambda other: encode_chat("messages", other, self._model, encoder).tokens,
            )
        if request.sampling.cfg_scale != 1:
            negative = encode_negative_chat(self._negative_text, chat.input, self._model, self._encoder)
            request = replace(request, negative_prompt=negative)
        request, expected_answer = chat.constrain(self._fitted(request, self._max_tokens), self._grammars)
        limits, defaults = self._source.limits, self._deployment.defaults
        budget_tokens = defaults.reasoning_tokens if limits.reasoning_tokens is None else limits.reasoning_tokens
        if budget_tokens is not None:
            message = limits.reasoning_end_message or defaults.reasoning_end_message
            budget = reasoning_budget(budget_tokens, message, expected_answer.format, self._model.tokenizer)
            request = replace(request, reasoning_budget=budget)
        return PreparedGeneration(self._source, self._choices(request), expected_answer)

    def _build_infill(self, infill: InfillPrompt) -> PreparedGeneration:
        markers = self._deployment.infill_tokens
        if markers is None:
            raise FieldError("suffix", f"cannot be used, since {NO_INFILL_TOKENS}")
        room = prompt_room(self._model.request_tokens, self._max_tokens)
        suffix_first = self._deployment.defaults.is_infill_suffix_first
        prompt, is_cut = encode_infill(infill, markers, self._model, room, suffix_first)
        request = replace(
            self._shared,
            prompt=prompt,
            negative_prompt=self._negative_of_text(prompt),
            stop_tokens=(*self._shared.stop_tokens, *markers.end_tokens),
        )
        requests = self._choices(self._fitted(request, self._max_tokens))
        return PreparedGeneration(self._source, requests, is_prompt_cut=is_cut)

    @property
    def _shared(self) -> EngineRequest:
        """A request with the settings that every prompt shares. Masks and grammars are costly, so it is built once.

        Python 3.11's `cached_property` is avoided: it has one lock for all instances, which a slow grammar would hold.
        """
        if self._built_shared is None:
            self._built_shared = self._build_shared()
        return self._built_shared

    def _build_shared(self) -> EngineRequest:
        source, deployment = self._source, self._deployment
        tokenizer = self._model.tokenizer
        vocabulary = tokenizer.vocabulary

        sampling = apply_overrides(deployment.default_sampling, source.sampling, tokenizer)
        if "top_k" not in source.sampling.params and "top_k" not in deployment.defaults.sampling.params:
            sampling = without_default_top_k(sampling)
        deployment.slow_order_log.check(sampling)
        if source.choices > deployment.pool.peak_slots:
            raise FieldError("n", f"may be at most {deployment.pool.peak_slots}, the number of slots")
        grammar = self._grammars.compile(source.constraint) if source.constraint else deployment.default_grammar
        if self._max_tokens != NO_LIMIT and self._max_tokens < source.limits.min_tokens:
            raise FieldError("min_tokens", f"may not be more than max_tokens, which is {self._max_tokens}")
        if source.limits.reasoning_tokens is not None and not isinstance(source.prompt, ChatPrompt):
            raise FieldError("reasoning_budget_tokens", asks_for("a limit on thinking outside a chat"))
        shown_tokens = tuple(control_ids(source.shown_controls, tokenizer).values())
        phrase_mask = deployment.phrase_masks.allowed_mask(sampling.banned_strings, self._cache_scope)
        return EngineRequest(
            id=0,
            prompt=(),
            max_tokens=0,
            sampling=sampling,
            adapters=deployment.adapters.for_request(source.lora),
            stops=source.stops,
            logprobs=source.logprobs,
            post_sampling=source.post_sampling_logprobs,
            post_mask=source.post_mask_logprobs,
            cache_prompt=source.cache.cache_prompt,
            cache_salt=source.cache.cache_salt,
            min_tokens=source.limits.min_tokens,
            min_indent=source.limits.min_indent,
            max_generation_seconds=source.limits.max_generation_seconds,
            grammar=grammar,
            grammar_triggers=source.constraint.triggers if source.constraint else (),
            allowed_mask=narrowed_mask(phrase_mask, source.allowed_tokens, vocabulary),
            stop_tokens=checked_ids("stop_token_ids", source.stop_tokens, vocabulary),
            shown_tokens=tuple(vocabulary.control_tokens) if source.shows_control_tokens else shown_tokens,
            named_controls=named_controls(source.stops, sampling, tokenizer),
            scores_prompt=source.scores_prompt,
            reports_progress=source.reports_progress,
        )

    @property
    def _max_tokens(self) -> int:
        candidates = (self._source.max_tokens, self._deployment.defaults.max_tokens)
        return next((tokens for tokens in candidates if tokens is not None), NO_LIMIT)

    @property
    def _negative_text(self) -> str:
        given = self._source.sampling.negative_prompt
        return (self._deployment.defaults.sampling.negative_prompt or "") if given is None else given

    def _context_tokens(self, asked_tokens: int) -> int:
        return min(asked_tokens, self._model.request_tokens) if asked_tokens > 0 else self._model.request_tokens

    def _fitted(self, request: EngineRequest, max_tokens: int) -> EngineRequest:
        """The request with a `max_tokens` that its context can hold, or can reach by context shift if that is on."""
        config = self._deployment.pool.config
        limits = self._deployment.sequence_limits(request)
        room = request.max_new_tokens(limits)
        least_room = 0 if max_tokens == 0 else 1
        if room < least_room:
            raise FieldError(
                "negative_prompt",
                f"and the prompt leave no room for an answer in a pool of {config.pool_tokens} tokens",
            )
        if config.context_shift and not request.images and (max_tokens == NO_LIMIT or max_tokens > room):
            request = self._with_context_shift(request, limits)
            room = MAX_ANSWER_CONTEXTS * self._model.request_tokens
        return replace(request, max_tokens=room if max_tokens == NO_LIMIT else min(max_tokens, room))

    def _with_context_shift(self, request: EngineRequest, limits: list[int]) -> EngineRequest:
        keep_tokens = self._source.keep_tokens
        if keep_tokens is None:
            keep_tokens = self._deployment.defaults.keep_tokens
        request = replace(request, keep_tokens=keep_tokens, discard_tokens=self._source.discard_tokens)
        try:
            shift_rules_for(request, limits, self._model.tokenizer.vocabulary.bos_id)
        except ValueError as error:
            raise FieldError("n_keep", str(error)) from None
        return request

    def _choices(self, request: EngineRequest) -> list[EngineRequest]:
        """A request for each choice of one prompt. They arrive together, so a worker computes their prompt once."""
        count = self._source.choices
        if count > 1 and not request.cache_prompt:
            # The choices still share their prompt's pages, under a salt that no other request can know.
            request = replace(request, cache_prompt=True, cache_salt=secrets.token_hex(16))
        sampling = with_seed(request.sampling)
        return [replace(request, id=next(self._request_ids), sampling=sampling, choice=index) for index in range(count)]
