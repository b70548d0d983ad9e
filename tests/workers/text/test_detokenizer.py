import codecs
import random

import pytest

from treadle.workers.text.detokenizer import Detokenizer
from treadle.workers.text.vocabulary import Vocabulary


def stream_of(pieces, stops):
    return Detokenizer(Vocabulary([piece.encode() if isinstance(piece, str) else piece for piece in pieces]), stops)


def expected(data, stops, ended):
    """All that should have been sent after these bytes, and the stop that matched, from the whole string."""
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(data, final=ended)
    for start in range(len(text)):
        if matches := [stop for stop in stops if text.startswith(stop, start)]:
            return text[:start], min(matches, key=len)
    for start in range(len(text)):
        if not ended and any(stop.startswith(text[start:]) for stop in stops):
            return text[:start], None
    return text, None


def test_text_held_for_a_stop_string_comes_out_at_the_end():
    stream = stream_of(["ple", "as", ""], ["assistant"])
    assert [stream.push(0), stream.push(1), stream.push(2), stream.flush(), stream.flush()] == ["ple", "", "", "as", ""]
    assert stream.matched_stop is None


def test_a_stop_string_is_found_across_tokens_and_nothing_follows_it():
    stream = stream_of([" six", ",", " seven"], ["ix, sev"])
    assert [stream.push(0), stream.push(1), stream.push(2), stream.push(0), stream.flush()] == [" s", "", "", "", ""]
    assert stream.matched_stop == "ix, sev"


def test_the_stop_that_starts_first_wins_within_a_token():
    stream = stream_of(["xabcd"], ["bc", "abcd"])
    assert (stream.push(0), stream.matched_stop) == ("x", "abcd")


@pytest.mark.parametrize("stops", [[], ["never"]])
def test_a_character_waits_for_its_last_byte_and_a_cut_one_is_replaced(stops):
    stream = stream_of([b"a\xe2", b"\x82", b"\xac"], stops)
    assert [stream.push(token) for token in (0, 1, 2, 0, 1)] == ["a", "", "€", "a", ""]
    assert stream.flush() == "\ufffd"


def test_after_every_token_exactly_the_safe_text_has_been_sent():
    rng = random.Random(0)
    pieces = [b"", b"a", b"b", b"c", b"ab", b"ba", b"aab", b"abcab", b"\xc3", b"\xa9", b"\xa9a", b"b\xe2\x82", b"\xac"]
    for _ in range(4000):
        stops = ["".join(rng.choices("aaabbcé€\ufffd", k=rng.randint(1, 6))) for _ in range(rng.randint(0, 5))]
        stream, data, sent = stream_of(pieces, stops), b"", ""
        for token in rng.choices(range(len(pieces)), k=rng.randint(0, 16)):
            data += pieces[token]
            sent += stream.push(token)
            assert (sent, stream.matched_stop) == expected(data, stops, ended=False)
            if stream.matched_stop:
                break
        else:
            assert (sent + stream.flush(), stream.matched_stop) == expected(data, stops, ended=True)


def test_many_long_stops_that_nearly_match_hold_only_what_they_must():
    stops = ["a" * 1022 + chr(0x100 + index) + "a" for index in range(256)]
    stream = stream_of(["a", chr(0x1FF)], stops)
    assert "".join(stream.push(0) for _ in range(3000)) == "a" * (3000 - 1022)
    assert (stream.push(1), stream.push(0), stream.matched_stop) == ("", "", stops[-1])
