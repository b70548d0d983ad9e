"""Stop strings in a reply that opens with reasoning."""

import random

from treadle.workers.text.chat.answer_parser import AnswerFormat
from treadle.workers.text.stops import AnswerStopFinder


def test_however_text_arrives_only_the_answer_is_cut():
    rng = random.Random(0)
    for _ in range(500):
        thought, answer = ("".join(rng.choices("ab<\n", k=rng.randrange(8))) for _ in range(2))
        thinking, before = rng.choice(
            [("maybe", ""), ("maybe", f"<think>{thought}</think>\n"), ("opened", f"{thought}</think>")]
        )
        answer, stop = "x" + answer, "".join(rng.choices("ab<\n", k=rng.randint(1, 2)))
        finder, rest, sent = AnswerStopFinder([stop], AnswerFormat(thinking)), before + answer, ""
        while rest:
            count = rng.randint(1, 6)
            sent, rest = sent + finder.push(rest[:count]), rest[count:]
        sent += finder.push("", last=True)
        assert sent == before + answer.partition(stop)[0]
        assert finder.stopped == (stop if stop in answer else None)
