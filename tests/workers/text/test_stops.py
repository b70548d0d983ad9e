"""Stop strings in a reply that opens with reasoning."""

import random

from treadle.workers.text.chat.answer_parser import AnswerFormat
from treadle.workers.text.stops import ReasoningAwareStopMatcher


def test_however_text_arrives_only_the_answer_is_cut():
    rng = random.Random(0)
    for _ in range(500):
        reasoning, answer = ("".join(rng.choices("ab<\n", k=rng.randrange(8))) for _ in range(2))
        reasoning_start, before = rng.choice(
            [("maybe", ""), ("maybe", f"<think>{reasoning}</think>\n"), ("opened", f"{reasoning}</think>")]
        )
        answer, stop = "x" + answer, "".join(rng.choices("ab<\n", k=rng.randint(1, 2)))
        matcher, rest, sent = ReasoningAwareStopMatcher([stop], AnswerFormat(reasoning_start)), before + answer, ""
        while rest:
            count = rng.randint(1, 6)
            sent, rest = sent + matcher.push(rest[:count]), rest[count:]
        sent += matcher.push("", last=True)
        assert sent == before + answer.partition(stop)[0]
        assert matcher.matched_stop == (stop if stop in answer else None)
