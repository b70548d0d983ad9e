"""The kinds of workload, and the seeded requests that are made for them.

A conversation's lengths depend on the seed and its index. Its words depend on the run too, or each run would find the
last one's prompts in the server's prefix cache.
"""

from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from random import Random

from treadle.daemon.loadtest.driver import BenchRequest
from treadle.daemon.loadtest.settings import Json, TokenRange, Workload
from treadle.daemon.loadtest.target import TargetServer, chat_messages

PENALTY_FIELDS = {
    "repeat_penalty": 1.1,
    "repetition_penalty": 1.1,  # vLLM's name
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "dry_multiplier": 0.8,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
}
GUIDANCE_FIELDS = {"cfg_scale": 1.5, "negative_prompt": "Be dull and brief."}
# A request with one of these fields may end before its limit.
EARLY_STOP_FIELDS = ("stop", "response_format", "json_schema", "grammar", "regex", "tools")
DEFAULT_PREFIX_SHARE = 7 / 8  # of the shortest prompt
# In the mix, some clients disconnect early and some read slowly.
DISCONNECTING_SHARE = 0.1
SLOW_SHARE = 0.1
MAX_CHUNKS_BEFORE_DISCONNECT = 8
# The random prefix of a replayed prompt that is given as token ids. Every vocabulary has these ids.
RANDOM_PREFIX_TOKENS = 3
RANDOM_PREFIX_ID_RANGE = (100, 200)


@dataclass(frozen=True)
class WorkloadKind:
    """The default lengths and the fields of one value of `--workload`."""

    prompt_tokens: TokenRange
    output_tokens: TokenRange
    has_system: bool = False  # whether it has a system message
    fields: Json = field(default_factory=dict)
    mix_weight: int = 0  # how often it is drawn under `--workload mix`
    shares_prefix: bool = False  # whether every conversation has the same system message
    follow_up_tokens: int = 0  # of each user's message after the first; 0 if a conversation has only one


WORKLOAD_KINDS = {
    "chat": WorkloadKind((64, 256), (64, 192), mix_weight=8),
    "turns": WorkloadKind((64, 128), (32, 96), mix_weight=1, follow_up_tokens=24),
    "shared": WorkloadKind((1024, 1152), (32, 96), has_system=True, shares_prefix=True, mix_weight=4),
    "long": WorkloadKind((2000, 4000), (32, 96), mix_weight=1),
    "roleplay": WorkloadKind((512, 1024), (128, 256), has_system=True, fields=PENALTY_FIELDS, mix_weight=3),
    "guidance": WorkloadKind((64, 256), (64, 192), has_system=True, fields=GUIDANCE_FIELDS, mix_weight=1),
    "json": WorkloadKind((64, 256), (64, 192), mix_weight=2),
    # Long instructions and tools, and then a tool's result in each turn.
    "agent": WorkloadKind((4096, 4224), (48, 160), has_system=True, shares_prefix=True, follow_up_tokens=384),
}


def sharing_kind(workload_name: str) -> WorkloadKind:
    """The kind whose prompts have the shared prefix, in this workload."""
    return WORKLOAD_KINDS["agent" if workload_name == "agent" else "shared"]


async def prepare_target(target: TargetServer, workload: Workload, timeout_seconds: float) -> None:
    """Finds out as much about a server as this workload needs. A replay has no filler, so it needs no calibration."""
    await target.discover(timeout_seconds)
    kind_names = [name for name in WORKLOAD_KINDS if workload.name in (name, "mix")]
    if kind_names:
        await target.calibrate(has_system=any(WORKLOAD_KINDS[name].has_system for name in kind_names))
    if "guidance" in kind_names:
        await target.check_guidance()


class RequestGenerator:
    """Makes the requests of one run.

    Each conversation has two random streams. `shape_random` draws its kind, lengths and seeds, and is the same in every
    run. `word_random` draws its words, and differs with `run_id`.

    With `neighbour_fields`, every second request gets those fields, to see what they cost the others.
    """

    def __init__(self, workload: Workload, target: TargetServer, run_id: int, neighbour_fields: Json | None) -> None:
        self._workload = workload
        self._target = target
        self._run_id = run_id
        self._neighbour_fields = neighbour_fields
        self._indices = count()
        self._follow_ups: deque[BenchRequest] = deque()
        self._prefix_tokens = workload.prefix_tokens or self._default_prefix_tokens()
        self._shared_prefix = target.filler.generate(Random(f"{workload.seed} {run_id} prefix"), self._prefix_tokens)

    def next_request(self) -> BenchRequest:
        """The next turn of a conversation if one is waiting, or else the first of a new one."""
        if self._follow_ups:
            return self._follow_ups.popleft()
        workload = self._workload
        index = next(self._indices)
        shape_random = Random(f"{workload.seed} {index}")
        word_random = Random(f"{workload.seed} {self._run_id} {index}")
        if workload.recorded:
            request = self._replayed_request(index, shape_random)
        else:
            request = self._synthetic_request(shape_random, word_random)
        request.body = {"seed": shape_random.getrandbits(31)} | request.body | workload.extra_body
        kind = WORKLOAD_KINDS.get(request.group)
        if kind and kind.follow_up_tokens and workload.turns > 1:
            request.next_turn = partial(
                self._follow_up, request.group, request, workload.turns - 1, shape_random, word_random
            )
        if self._neighbour_fields is not None:
            if index % 2 == 0:
                request.group = "plain"
            else:
                request.group = "neighbours"
                request.body |= self._neighbour_fields
        request.has_exact_length = _runs_to_its_limit(request.body if workload.recorded else workload.extra_body)
        return request

    def record_answer(self, request: BenchRequest, answer: str) -> None:
        """Queues the conversation's next turn, if it has one."""
        if request.next_turn:
            self._follow_ups.append(request.next_turn(answer))

    def _default_prefix_tokens(self) -> int:
        shortest_prompt_tokens, _ = self._workload.prompt_tokens or sharing_kind(self._workload.name).prompt_tokens
        filler_tokens = max(0, shortest_prompt_tokens - self._target.overhead_tokens[True])
        return int(DEFAULT_PREFIX_SHARE * filler_tokens)

    def _synthetic_request(self, shape_random: Random, word_random: Random) -> BenchRequest:
        workload = self._workload
        kind_name = workload.name
        if kind_name == "mix":
            (kind_name,) = shape_random.choices(
                list(WORKLOAD_KINDS), [kind.mix_weight for kind in WORKLOAD_KINDS.values()]
            )
        kind = WORKLOAD_KINDS[kind_name]
        prompt_tokens = shape_random.randint(*(workload.prompt_tokens or kind.prompt_tokens))
        body = {"messages": self._first_messages(kind_name, prompt_tokens, word_random)} | kind.fields
        if kind_name == "json":
            _, max_output_tokens = workload.output_tokens or kind.output_tokens
            body["response_format"] = _json_format_longer_than(max_output_tokens)
        output_tokens = self._draw_output_tokens(shape_random, kind_name)
        request = BenchRequest(body, output_tokens, kind_name, prompt_tokens, expects_cache_miss=not kind.shares_prefix)
        if workload.name == "mix":
            _draw_client_behaviour(request, shape_random)
        return request

    def _first_messages(self, kind_name: str, prompt_tokens: int, word_random: Random) -> list[Json]:
        """The messages that open a conversation, which with the chat template come to `prompt_tokens`."""
        filler = self._target.filler
        has_system = WORKLOAD_KINDS[kind_name].has_system
        filler_tokens = prompt_tokens - self._target.overhead_tokens[has_system]
        system: str | None = None
        system_tokens = 0
        if WORKLOAD_KINDS[kind_name].shares_prefix:
            system_tokens = self._prefix_tokens
            system = self._shared_prefix
        elif has_system:
            system_tokens = filler_tokens // 2
            system = filler.generate(word_random, system_tokens)
        return chat_messages(filler.generate(word_random, filler_tokens - system_tokens), system)

    def _follow_up(
        self,
        kind_name: str,
        previous: BenchRequest,
        turns_left: int,
        shape_random: Random,
        word_random: Random,
        answer: str,
    ) -> BenchRequest:
        """The turn after `previous`: the whole conversation so far, and a new message. `turns_left` counts this one."""
        user_text = self._target.filler.generate(word_random, WORKLOAD_KINDS[kind_name].follow_up_tokens)
        messages = [*previous.body["messages"], {"role": "assistant", "content": answer}, *chat_messages(user_text)]
        request = BenchRequest(
            body=previous.body | {"messages": messages, "seed": shape_random.getrandbits(31)},
            output_tokens=self._draw_output_tokens(shape_random, kind_name),
            group=previous.group,
            has_exact_length=previous.has_exact_length,
            expects_cache_miss=False,
        )
        if turns_left > 1:
            request.next_turn = partial(self._follow_up, kind_name, request, turns_left - 1, shape_random, word_random)
        return request

    def _replayed_request(self, index: int, shape_random: Random) -> BenchRequest:
        """A line of the replay file, which starts again when it runs out. Only its first pass is sent as written."""
        workload = self._workload
        pass_index, position = divmod(index, len(workload.recorded))
        recorded = workload.recorded[position]
        body = recorded.body
        if self._run_id > 0 or pass_index > 0:
            body = _with_random_prefix(body, Random(f"{workload.seed} {self._run_id} {pass_index} mark"))
        if recorded.output_tokens and not workload.output_tokens:
            output_tokens = recorded.output_tokens
        else:
            output_tokens = self._draw_output_tokens(shape_random, "chat")
        return BenchRequest(body, output_tokens, "replay", replay_line=recorded.line)

    def _draw_output_tokens(self, shape_random: Random, kind_name: str) -> int:
        return shape_random.randint(*(self._workload.output_tokens or WORKLOAD_KINDS[kind_name].output_tokens))


def _runs_to_its_limit(user_fields: Json) -> bool:
    """Whether an answer can be held to an exact length, given the fields that the user chose."""
    if "ignore_eos" in user_fields:
        return user_fields["ignore_eos"] is True
    return not any(user_fields.get(name) for name in EARLY_STOP_FIELDS)


def _draw_client_behaviour(request: BenchRequest, shape_random: Random) -> None:
    """Now and then makes a request's client one that disconnects early, or one that reads slowly."""
    draw = shape_random.random()
    if draw < DISCONNECTING_SHARE:
        request.group = "leaving"
        request.disconnect_after_chunks = shape_random.randint(1, MAX_CHUNKS_BEFORE_DISCONNECT)
    elif draw < DISCONNECTING_SHARE + SLOW_SHARE:
        request.group = "slow"
        request.is_slow = True


def _with_random_prefix(body: Json, random: Random) -> Json:
    """Puts a random prefix before a recorded prompt, so that the server has not cached it from an earlier pass.

    Every line of a pass gets the same random prefix, so prompts that shared a prefix still do.
    """
    prefix_tokens = [random.randrange(*RANDOM_PREFIX_ID_RANGE) for _ in range(RANDOM_PREFIX_TOKENS)]
    prefix_text = f"{random.randrange(10**6):06} "
    match body:
        case {"prompt": str(prompt)} | {"prompt": [str(prompt)]}:
            return body | {"prompt": prefix_text + prompt}
        case {"prompt": [list(prompt)]} | {"prompt": list(prompt)}:
            return body | {"prompt": prefix_tokens + prompt}
    first, *others = body["messages"]
    content = first.get("content") or ""
    if isinstance(content, list):
        content = [{"type": "text", "text": prefix_text}, *content]
    else:
        content = f"{prefix_text}{content}"
    return body | {"messages": [first | {"content": content}, *others]}


def _json_format_longer_than(output_tokens: int) -> Json:
    """A `response_format` that cannot be finished in so few tokens.

    A finished grammar would end the answer, whatever `ignore_eos` says.
    """

    def object_with(**properties: Json) -> Json:
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}

    item = object_with(name={"type": "string", "maxLength": 24}, count={"type": "integer"}, ripe={"type": "boolean"})
    schema = object_with(items={"type": "array", "items": item, "minItems": output_tokens // 6 + 1})
    return {"type": "json_schema", "json_schema": {"name": "stock", "strict": True, "schema": schema}}
