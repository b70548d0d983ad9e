"""Seeded requests. A conversation's lengths depend on the seed and its index, and its words on the run too."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from random import Random

from treadle.daemon.loadtest.driver import Job
from treadle.daemon.loadtest.settings import Json, Span, Workload
from treadle.daemon.loadtest.target import Target, messages

PENALTIES = {
    "repeat_penalty": 1.1,
    "repetition_penalty": 1.1,  # vLLM's name
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "dry_multiplier": 0.8,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
}
GUIDANCE = {"cfg_scale": 1.5, "negative_prompt": "Be dull and brief."}
TURN_TOKENS, LEAVES_WITHIN, UNRULY_SHARE = 24, 8, 0.1
PREFIX_SHARE = 7 / 8  # of the shortest prompt
MARK_TOKENS, MARK_TOKEN_IDS = 3, (100, 200)  # for a prompt of token ids. Every vocabulary has these
OWN_ENDINGS = ("stop", "response_format", "json_schema", "grammar", "regex", "tools")


@dataclass(frozen=True)
class Kind:
    prompt_tokens: Span
    output_tokens: Span
    has_system: bool = False
    fields: Json = field(default_factory=dict)
    weight: int = 0  # in the mix


KINDS = {
    "chat": Kind((64, 256), (64, 192), weight=8),
    "turns": Kind((64, 128), (32, 96), weight=1),
    "shared": Kind((1024, 1152), (32, 96), has_system=True, weight=4),
    "long": Kind((2000, 4000), (32, 96), weight=1),
    "roleplay": Kind((512, 1024), (128, 256), has_system=True, fields=PENALTIES, weight=3),
    "guidance": Kind((64, 256), (64, 192), has_system=True, fields=GUIDANCE, weight=1),
    "json": Kind((64, 256), (64, 192), weight=2),
}


def kinds_of(workload: Workload) -> list[str]:
    return [name for name in KINDS if workload.name in (name, "mix")]


async def prepare(target: Target, workload: Workload, timeout_seconds: float) -> None:
    await target.discover(timeout_seconds)
    if kinds := kinds_of(workload):
        await target.calibrate(any(KINDS[name].has_system for name in kinds))
    if "guidance" in kinds:
        await target.check_guidance()


class Jobs:
    """The requests of one run. `neighbours` are the fields that every second one gets, to see what they cost."""

    def __init__(self, workload: Workload, target: Target, run: int = 0, neighbours: Json | None = None) -> None:
        self._workload, self._target, self._run, self._neighbours = workload, target, run, neighbours
        self._indices = count()
        self._follow_ups: deque[Job] = deque()
        # Words differ between runs, or each run would find the last one's prompts in the server's cache.
        self._prefix_tokens = workload.prefix_tokens or int(
            PREFIX_SHARE * max(0, (workload.prompt_tokens or KINDS["shared"].prompt_tokens)[0] - self._overhead(True))
        )
        self._prefix = target.filler.text(Random(f"{workload.seed} {run} prefix"), self._prefix_tokens)

    def take(self) -> Job:
        if self._follow_ups:
            return self._follow_ups.popleft()
        workload, index = self._workload, next(self._indices)
        shape, words = Random(f"{workload.seed} {index}"), Random(f"{workload.seed} {self._run} {index}")
        job = self._replayed(index, shape) if workload.recorded else self._made(shape, words)
        job.body = {"seed": shape.getrandbits(31)} | job.body | workload.extra_body
        has_turns = job.group == "turns" and workload.turns > 1
        if self._neighbours is not None:
            job.group = "neighbours" if index % 2 else "plain"
            job.body |= self._neighbours if index % 2 else {}
        given = job.body if workload.recorded else workload.extra_body
        job.is_exact = given.get("ignore_eos", not any(given.get(name) for name in OWN_ENDINGS)) is True
        if has_turns:
            job.follow = partial(self._next_turn, job, workload.turns - 1, shape, words)
        return job

    def answered(self, job: Job, answer: str) -> None:
        if job.follow:
            self._follow_ups.append(job.follow(answer))

    def _made(self, shape: Random, words: Random) -> Job:
        workload, name, text = self._workload, self._workload.name, self._target.filler.text
        if name == "mix":
            (name,) = shape.choices(list(KINDS), [kind.weight for kind in KINDS.values()])
        kind = KINDS[name]
        prompt_tokens = shape.randint(*workload.prompt_tokens or kind.prompt_tokens)
        room, system = prompt_tokens - self._overhead(kind.has_system), None
        if name == "shared":
            room, system = room - self._prefix_tokens, self._prefix
        elif kind.has_system:
            room, system = room - room // 2, text(words, room // 2)
        body = {"messages": messages(text(words, room), system)} | kind.fields
        if name == "json":
            body["response_format"] = _endless_json((workload.output_tokens or kind.output_tokens)[1])
        job = Job(body, self._output_tokens(shape, name), name, prompt_tokens, is_fresh=name != "shared")
        if workload.name == "mix" and (draw := shape.random()) < 2 * UNRULY_SHARE:
            if draw < UNRULY_SHARE:
                job.group, job.leaves_after = "leaving", shape.randint(1, LEAVES_WITHIN)
            else:
                job.group, job.is_slow = "slow", True
        return job

    def _next_turn(self, last: Job, turns: int, shape: Random, words: Random, answer: str) -> Job:
        said = [{"role": "assistant", "content": answer}, *messages(self._target.filler.text(words, TURN_TOKENS))]
        body = last.body | {"messages": last.body["messages"] + said, "seed": shape.getrandbits(31)}
        job = Job(body, self._output_tokens(shape, "turns"), last.group, is_exact=last.is_exact, is_fresh=False)
        if turns > 1:
            job.follow = partial(self._next_turn, job, turns - 1, shape, words)
        return job

    def _replayed(self, index: int, shape: Random) -> Job:
        lap, place = divmod(index, len(self._workload.recorded))
        recorded = self._workload.recorded[place]
        is_repeat = self._run or lap
        body = _marked(recorded.body, Random(f"{self._workload.seed} {self._run} {lap} mark")) if is_repeat else None
        is_own = recorded.output_tokens and not self._workload.output_tokens
        output_tokens = (is_own and recorded.output_tokens) or self._output_tokens(shape, "chat")
        return Job(body or recorded.body, output_tokens, "replay", line=recorded.line)

    def _output_tokens(self, shape: Random, name: str) -> int:
        return shape.randint(*self._workload.output_tokens or KINDS[name].output_tokens)

    def _overhead(self, has_system: bool) -> int:
        return self._target.overhead_tokens[has_system]


def _marked(body: Json, random: Random) -> Json:
    """A recorded request behind a random mark, so that the server has not cached it from an earlier pass.

    Every line of a pass gets the same mark, so those that share a prefix still do.
    """
    tokens = [random.randrange(*MARK_TOKEN_IDS) for _ in range(MARK_TOKENS)]
    text = f"{random.randrange(10**6):06} "
    match body:
        case {"prompt": str(prompt)} | {"prompt": [str(prompt)]}:
            return body | {"prompt": text + prompt}
        case {"prompt": [list(prompt)]} | {"prompt": list(prompt)}:
            return body | {"prompt": tokens + prompt}
    first, *others = body["messages"]
    content = first.get("content") or ""
    content = [{"type": "text", "text": text}, *content] if isinstance(content, list) else f"{text}{content}"
    return body | {"messages": [first | {"content": content}, *others]}


def _endless_json(output_tokens: int) -> Json:
    """A finished grammar ends an answer whatever `ignore_eos` says, so this one cannot finish in so few tokens."""

    def record(**properties: Json) -> Json:
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}

    item = record(name={"type": "string", "maxLength": 24}, count={"type": "integer"}, ripe={"type": "boolean"})
    schema = record(items={"type": "array", "items": item, "minItems": output_tokens // 6 + 1})
    return {"type": "json_schema", "json_schema": {"name": "stock", "strict": True, "schema": schema}}
