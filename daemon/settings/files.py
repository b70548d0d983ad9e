"""Reading a text file that a flag names."""

import json

from treadle.daemon.settings.errors import InvalidSettingError
from treadle.daemon.system.syntax_errors import json_syntax_hint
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


def check_json_syntax(text: str, path: str, flag: str) -> None:
    """Refuse a file's text, as the flag's fault, unless it is JSON."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        raise InvalidSettingError(f"{path} is not valid JSON ({cause}){json_syntax_hint(error)}", flag) from None
    except (ValueError, RecursionError):
        raise InvalidSettingError(f"{path} is nested too deeply, or has too long a number", flag) from None
