"""Reading a text file that a flag names."""

from treadle.daemon.settings.errors import InvalidSettingError
from treadle.daemon.system.text_files import read_text
from treadle.workers.protocol.errors import InputError


def read_flag_file(path: str, flag: str, *, may_be_empty: bool = False) -> str:
    """The file's text. Any fault is reported as the flag's."""
    try:
        text = read_text(path)
    except InputError as error:
        raise InvalidSettingError(str(error), flag) from None
    if not may_be_empty and not text.strip():
        raise InvalidSettingError(f"{path} is empty", flag)
    return text
