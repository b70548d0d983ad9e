import pytest

from treadle.daemon.system.text_files import read_text
from treadle.workers.protocol.errors import InputError

WESTERN = "The café by the river opens at nine, and “nobody” minds the wait.\nIt costs £3.\n" * 5
RUSSIAN = "Старый смотритель маяка каждый вечер поднимался по лестнице и зажигал огонь.\n" * 5


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((WESTERN, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
        (RUSSIAN, "cp1251"),
    ],
    ids=lambda value: value[:9],
)
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, text, encoding, ending):
    (tmp_path / "t").write_bytes(text.replace("\n", ending).encode(encoding))
    assert read_text(str(tmp_path / "t")) == text


def test_a_short_western_text_is_not_taken_for_another_code_page(tmp_path):
    (tmp_path / "t").write_bytes("a naïve question\n".encode("cp1252"))
    assert read_text(str(tmp_path / "t")) == "a naïve question\n"


def test_short_files_that_are_full_of_punctuation_are_read_as_written(tmp_path):
    passwords = ["P#!Ci*HpP;`1|qUav?f\n", "<%K4`w~J;Dkt5$jH@s#3aO{iT\n"]
    for text in (*passwords, '{{ "<\uff5cUser\uff5c>" + message }}'):
        (tmp_path / "t").write_text(text, "utf-8")
        assert read_text(str(tmp_path / "t")) == text


def test_what_is_not_text_is_refused_by_name(tmp_path):
    (tmp_path / "binary").write_bytes(bytes(range(256)) * 20)
    for name in ("binary", "absent"):
        with pytest.raises(InputError, match=name):
            read_text(str(tmp_path / name))
