"""Rewrites of a string's `format` and `pattern`, where llguidance lacks them or is too loose."""

import re

from eaglejax.grammar.json_schema.document import Schema, also_require

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"  # parsers know no year 0
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"  # 04, 08, ... 96
_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])"
    "|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_MINUTE})"  # nor a leap second
_HEX = "[0-9a-fA-F]"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}{{2}}==|{digit}{{3}}=)?"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "base64": _base64("[A-Za-z0-9+/]"),
    "byte": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
}
# Formats from pydantic and OpenAPI that any string fits.
_HINTS = ("binary", "password", "path", "int32", "int64", "float", "double")
# The standard's other formats. llguidance enforces the first line, and refuses the rest.
_STANDARD = (
    *("duration", "email", "hostname", "ipv4", "ipv6", "uri"),
    *("idn-email", "idn-hostname", "iri", "iri-reference"),
    *("regex", "uri-reference", "uri-template"),
)
MAX_HOSTNAME = 253

_LEADING_LOOK_AHEAD = re.compile(r"\^\(\?=((?:[^()\\]|\\.)*+)\)")
# Negative look-aheads with which schema generators begin a pattern, and an equivalent of each.
_EXCLUSIONS = {
    r"(?!\.)": r"^(?:[^.][\s\S]*)?$",  # Zod's e-mail address has this and the next
    r"(?!.*\.\.)": r"^\.?(?:[^.]+\.)*[^.]*$",
    r"(?!^[-+.]*$)": r"[^-+.]",  # pydantic's Decimal
}
_ZOD_DURATION = (  # which every `format: duration` matches
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)


def restate_format(part: Schema) -> None:
    """Replace a `format` with a regex. A non-standard one is defined by a `pattern` beside it."""
    if not isinstance(name := part.get("format"), str):
        return
    beside = [part, *others] if isinstance(others := part.get("allOf"), list) else [part]
    has_pattern = any(isinstance(each, dict) and "pattern" in each for each in beside)
    is_defined = has_pattern and name not in _STANDARD
    if name == "duration" and part.get("pattern") == _ZOD_DURATION:
        del part["pattern"]
    elif name == "hostname":
        also_require(part, {"maxLength": MAX_HOSTNAME})
    elif name in FORMATS and not (is_defined and name.startswith("base64")):  # padding varies
        del part["format"]
        _also_match(part, f"^(?:{FORMATS[name]})$")
    elif name in _HINTS or is_defined:
        del part["format"]


def restate_look_aheads(part: Schema) -> None:
    """Turn leading look-aheads, which llguidance lacks, into patterns that must also match."""
    if _has_alternatives(str(part.get("pattern"))):  # a look-ahead then binds only the first
        return
    for ahead, equivalent in _EXCLUSIONS.items():
        if isinstance(pattern := part.get("pattern"), str) and pattern.startswith(f"^{ahead}"):
            part["pattern"] = pattern.replace(ahead, "", 1)
            _also_match(part, equivalent)
    while found := _LEADING_LOOK_AHEAD.match(str(part.get("pattern"))):
        part["pattern"] = "^" + found.string[found.end() :]
        _also_match(part, f"^(?:{found[1]})")


def _has_alternatives(pattern: str) -> bool:
    """Whether the pattern has a `|` outside all groups."""
    depth = 0
    for piece in re.findall(r"\\.|\[(?:[^\]\\]|\\.)*+\]?|[()|]", pattern):
        if piece == "|" and depth == 0:
            return True
        depth += (piece == "(") - (piece == ")")
    return False


def _also_match(part: Schema, pattern: str) -> None:
    if "pattern" in part:
        also_require(part, {"pattern": pattern})
    else:
        part["pattern"] = pattern
