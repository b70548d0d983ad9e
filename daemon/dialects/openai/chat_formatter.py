"""Formats the reply to an OpenAI chat. Whole and streamed replies are made from the same deltas, so they agree."""

from collections.abc import Iterable

from treadle.daemon.chat.answer_format import ExpectedAnswer
from treadle.daemon.chat.answer_reader import AnswerDelta, AnswerReader, ArgumentsDelta, TextDelta, ToolCallStart
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.logprobs import logprob_entries
from treadle.daemon.dialects.openai.choices import TEXT_GAP, ChoicesEnvelope, OpenAiFields, finish_reason
from treadle.daemon.dialects.reply_formatter import ReplyFormatter, TextChunkTemplate
from treadle.daemon.dialects.usage import StreamProgress, timings, usage
from treadle.daemon.fields.json_body import Json
from treadle.daemon.generation.request_group import Answer
from treadle.daemon.http.responses import dump_chunk, dump_json, dump_plain
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import EngineRequest

_MESSAGE_KEYS = {"reasoning": "reasoning_content", "content": "content"}  # for each channel
_EMPTY_DELTA = '"delta":{}'


class ChatFormatter(ReplyFormatter):
    """The `ReplyFormatter` of /v1/chat/completions."""

    def __init__(
        self,
        deployment: Deployment,
        requests: list[EngineRequest],
        expected: ExpectedAnswer,
        fields: OpenAiFields,
        *,
        includes_reasoning: bool,
        echoes: bool,
    ) -> None:
        self._model = deployment.model
        self._envelope = ChoicesEnvelope(deployment, "chatcmpl", "chat.completion", "chat.completion.chunk")
        self._includes_usage = fields.stream_options.include_usage
        # These go by the choice's index.
        self._readers = [AnswerReader(expected, includes_reasoning) for _ in requests]
        self._progress = [StreamProgress(request, fields) for request in requests]
        self._unsent_echoes = [expected.continued_text if echoes else ""] * len(requests)

    def whole_reply(self, answers: list[Answer]) -> Json:
        choices = []
        for answer in answers:
            choice = {
                "index": answer.index,
                "message": _whole_message(self._read(answer.index, answer.event.text, is_last=True)),
                "logprobs": None if answer.request.logprobs is None else self._logprobs(answer.event),
                "finish_reason": self._finish_reason(answer),
            }
            choices.append(choice)
        return self._envelope.whole(choices, answers, self._usage(answers))

    def stream_start(self) -> str:
        role = '"delta":{"role":"assistant","content":""}'
        return "".join(self._envelope.chunk(index, role) for index in range(len(self._readers)))

    def stream_event(self, index: int, event: GenerationEvent) -> str:
        """The chunks for one event. Logprobs are sent with their tokens, even while the tokens' text is held back."""
        deltas = self._read(index, event.text)
        progress = self._progress[index].progress_members(event)
        timing = self._progress[index].timing_members(event)
        chunks = self._envelope.chunk(index, _EMPTY_DELTA, extras=progress) if progress else ""
        if not (deltas or event.logprobs):
            return chunks
        first = _delta_member(deltas[0]) if deltas else '"delta":{"content":""}'
        logprobs = dump_json(self._logprobs(event)) if event.logprobs else "null"
        chunks += self._envelope.chunk(index, first, logprobs, extras=timing)
        return chunks + self._chunks(index, deltas[1:]) if len(deltas) > 1 else chunks

    def text_template(self, index: int) -> TextChunkTemplate | None:
        if self._progress[index].shows_timings or not self._readers[index].is_rest_content:
            return None
        return self._envelope.template(index, f'"delta":{{"content":{TEXT_GAP}}}')

    def stream_finish(self, answer: Answer) -> str:
        held_back = self._chunks(answer.index, self._read(answer.index, "", is_last=True))
        reason = dump_plain(self._finish_reason(answer))
        extras = {"timings": timings(answer)}
        return held_back + self._envelope.chunk(answer.index, _EMPTY_DELTA, reason=reason, extras=extras)

    def stream_end(self, answers: list[Answer]) -> str:
        return self._envelope.stream_end(answers, self._usage(answers) if self._includes_usage else None)

    def _read(self, index: int, text: str, is_last: bool = False) -> list[AnswerDelta]:
        deltas = self._readers[index].read(text, is_last)
        if echo := self._unsent_echoes[index]:
            deltas.insert(0, TextDelta(echo, ("content",)))
            self._unsent_echoes[index] = ""
        return deltas

    def _chunks(self, index: int, deltas: list[AnswerDelta]) -> str:
        return "".join(self._envelope.chunk(index, _delta_member(delta)) for delta in deltas)

    def _logprobs(self, event: GenerationEvent) -> Json:
        return {"content": logprob_entries(event, self._model)}

    def _finish_reason(self, answer: Answer) -> str:
        """The choice's `finish_reason`. Call this only once the answer's text has been read to its end."""
        reason = finish_reason(answer.finish)
        return "tool_calls" if reason == "stop" and self._readers[answer.index].has_complete_calls else reason

    def _usage(self, answers: list[Answer]) -> Json:
        reasoning_tokens = sum(
            self._readers[answer.index].count_reasoning_tokens(answer.event.tokens, self._model) for answer in answers
        )
        return usage(answers) | {"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}}


def _delta_member(delta: AnswerDelta) -> str:
    """The `delta` of a chunk's choice, as JSON."""
    members: Json
    if isinstance(delta, TextDelta):
        members = {_MESSAGE_KEYS[channel]: delta.text for channel in delta.channels}
    elif isinstance(delta, ToolCallStart):
        members = {"tool_calls": [{"index": delta.index} | _new_call(delta)]}
    else:
        members = {"tool_calls": [{"index": delta.index, "function": {"arguments": delta.text}}]}
    return f'"delta":{dump_chunk(members)}'


def _whole_message(deltas: Iterable[AnswerDelta]) -> Json:
    message: Json = {"role": "assistant", "content": ""}
    calls: list[Json] = []
    for delta in deltas:
        match delta:
            case TextDelta():
                for channel in delta.channels:
                    key = _MESSAGE_KEYS[channel]
                    message[key] = message.get(key, "") + delta.text
            case ToolCallStart():
                calls.append(_new_call(delta))
            case ArgumentsDelta():
                calls[delta.index]["function"]["arguments"] += delta.text
    if calls:
        message |= {"content": message["content"] or None, "tool_calls": calls}
    return message


def _new_call(start: ToolCallStart) -> Json:
    return {"id": start.id, "type": "function", "function": {"name": start.name, "arguments": ""}}
