"""The pattern of each `format` that is enforced. Each is narrower than its standard, and bounds its numbers."""

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MULTIPLE_OF_FOUR = r"(?:0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = rf"(?:\d\d{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)"
_MONTH_AND_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[-+]{_HOUR_AND_MINUTE})"

_COUNT = r"\d{1,6}"
_DURATION_TIME = f"T(?:{_COUNT}H(?:{_COUNT}M(?:{_COUNT}S)?)?|{_COUNT}M(?:{_COUNT}S)?|{_COUNT}S)"
_DURATION_DATE = f"(?:{_COUNT}Y(?:{_COUNT}M(?:{_COUNT}D)?)?|{_COUNT}M(?:{_COUNT}D)?|{_COUNT}D)"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_HEXTET = f"{_HEX}{{1,4}}"


def _hextets(least: int, most: int) -> str:
    if most == 0:
        return ""
    groups = f"(?:{_HEXTET}(?::{_HEXTET}){{{max(least - 1, 0)},{most - 1}}})"
    return groups if least else f"{groups}?"


def _ipv6() -> str:
    """Eight groups, or seven at most around a double colon."""
    shortened = (f"{_hextets(before, before)}::{_hextets(0, 7 - before)}" for before in range(8))
    return f"(?:{'|'.join([_hextets(8, 8), *shortened])})"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_LABEL_END = "(?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_LABEL = f"[a-zA-Z0-9]{_LABEL_END}"
_TOP_LABEL = f"[a-zA-Z]{_LABEL_END}"
_HOSTNAME = rf"(?:{_LABEL}\.){{0,7}}{_TOP_LABEL}"
_MAILBOX_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]{1,64}"
_PATH_CHARACTER = f"(?:[a-zA-Z0-9._~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_URI_END = f"(?:{_PATH_CHARACTER}|[/?])*"
_PORT = r"(?:[1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_USER = r"[\w.~-]{1,64}(?::[\w.~-]{1,64})?@"
_AUTHORITY = rf"(?:{_USER})?(?:{_HOSTNAME}|{_IPV4}|\[{_ipv6()}\])(?::{_PORT})?"
_URI_BODY = f"(?://{_AUTHORITY}(?:[/?]{_URI_END})?|(?:///|/?{_PATH_CHARACTER}){_URI_END})"

FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DURATION_DATE}(?:{_DURATION_TIME})?|{_DURATION_TIME}|{_COUNT}W)",
    "email": rf"{_MAILBOX_WORD}(?:\.{_MAILBOX_WORD}){{0,7}}@(?:{_LABEL}\.){{1,7}}{_TOP_LABEL}",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]{{0,31}}:{_URI_BODY}(?:#{_URI_END})?",
    "uuid": _uuid(),
    # Pydantic's own names
    "ipvanyaddress": f"{_IPV4}|{_ipv6()}",
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
}
