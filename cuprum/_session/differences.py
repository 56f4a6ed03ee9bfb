"""Tells whether a script meets something in which a session differs from one long-lived bash.

bash cannot tell us that a script has read a variable. So we go by the script's words, and by those
of the functions that it names. That is no parse of bash, so it only ever decides what we report.
"""

import re
from collections.abc import Iterator, Mapping

_COMMAND = rb"(?:^|[;&|({]|\b(?:then|do|else|if|builtin))[ \t]*"
_DIFFERENCES = {
    "descriptors": _COMMAND + rb"(?:exec\s+(?:\d*|&|\{\w+\})[<>]|coproc\b)",
    "$$": rb"\$\{?(?:\$|BASHPID\b)",
    "RANDOM": rb"(?<![\w$])RANDOM=",
    "unset": _COMMAND + rb"(?:unset|export -n)(?:[ \t]+[\w-]+)*[ \t]+(?:RANDOM|SECONDS|PWD)\b",
    "getopts": _COMMAND + rb"getopts\b",
    "LINENO": rb"\b(?:BASH_)?LINENO\b",
    "hash": _COMMAND + rb"hash[ \t]*(?:$|[;&|)>])",
    "enable": _COMMAND + rb"enable[ \t]+-[nf]",
    "history": _COMMAND + rb"history\b",
    "times": _COMMAND + rb"times\b",
}
_WORTH_A_LOOK = re.compile(
    rb"exec|coproc|\$\{?\$|BASH|RANDOM|unset|export -n|getopts|LINENO|hash|enable|history|times"
)

_LAST_ARGUMENT, _STATUSES = rb"\$\{?_(?!\w)", rb"\$\{?#?PIPESTATUS\b"
_NOTES = {
    _LAST_ARGUMENT: "bash: $_ does not carry over from an earlier script\n",
    _STATUSES: "bash: PIPESTATUS has only $? here, since it does not carry over from an earlier "
    "script\n",
}

_QUOTED = re.compile(
    rb"""\\. | \$[$\#] | (?<![^\s;&|(])(?P<comment>\#[^\n]*)
    | (?<!<)<<-?[ \t]*(?P<quote>['"\\]?)(?P<end>[A-Za-z_]\w*)['"]?(?P<line>[^\n]*)
        (?P<document>.*?)(?:\n\t*(?P=end)(?=\n|\Z)|\Z)
    | (?P<code>\b(?:trap|eval|alias)[ \t]+(?:--[ \t]+|[\w-]+=)?)?
        (?: '(?P<single>[^']*)' | "(?P<double>(?:[^"\\]|\\.)*+)" )""",
    re.DOTALL | re.VERBOSE,
)
_EXPANSION = re.compile(rb"\\.|(\$\{?(?:\$|#?\w+))", re.DOTALL)
_FUNCTION = re.compile(
    rb"(?:\bfunction[ \t]+([\w:.-]+)(?:[ \t]*\(\))?|(?<![\w:.-])([\w:.-]++)[ \t]*\(\))"
    rb"\s*\{(.*?)[;\n]\s*\}",
    re.DOTALL,
)
_WORD = re.compile(rb"[\w:.-]+")
_KEYWORDS = re.compile(rb"\s*(?:(?:if|then|elif|else|do|while|until|time|[{!])(?:\s+|$))*")


def not_carried(
    script: bytes, functions: Mapping[bytes, bytes], *, is_first: bool
) -> tuple[str, ...]:
    """The names for ``Result.not_carried``. ``functions`` are those of earlier scripts."""
    earlier = b"\n".join(_named_in(script, functions))
    if not (_WORTH_A_LOOK.search(script) or _WORTH_A_LOOK.search(earlier)):
        return ()
    earlier = _without_text(earlier, keeps_code=True)
    code = b"%b\n%b" % (_without_text(script, keeps_code=True), earlier)
    met = [name for name, sign in _DIFFERENCES.items() if re.search(sign, code, re.MULTILINE)]
    if is_first and "LINENO" in met and not re.search(rb"\btrap\b", code):
        met.remove("LINENO")  # One bash would count the same, unless a later script is to use it.
    return (*met, "BASH_SOURCE") if b"BASH_SOURCE" in earlier else tuple(met)


def notes(script: bytes, functions: Mapping[bytes, bytes]) -> str:
    """What to tell a script that reads ``$_`` or ``PIPESTATUS`` before a command has set it."""
    whole = b"\n".join([*_named_in(script, functions), script])
    variables = [each for each in _NOTES if re.search(each, whole)]
    if not variables:
        return ""
    code = _without_text(whole, keeps_code=False)
    bodies = {first or second: body for first, second, body in _FUNCTION.findall(code)}
    code = _FUNCTION.sub(b"", code)
    return "".join(_NOTES[each] for each in variables if _reads_first(each, code, bodies))


def _reads_first(variable: bytes, code: bytes, functions: Mapping[bytes, bytes]) -> bool:
    for part in re.split(rb"[;\n]|&&|\|\|", re.sub(rb"[$<]\([^()]*\)", _expansions, code)):
        if re.search(variable, part):
            return True
        command = _KEYWORDS.sub(b"", part, count=1).strip()
        if not command or re.match(rb"(?:for|case|select)\b", command):
            continue
        if (name := command.split()[0]) in functions:
            others = {each: body for each, body in functions.items() if each != name}
            return _reads_first(variable, functions[name], others)
        # Only a simple command that bash runs itself has a last argument.
        if variable == _STATUSES or not re.search(rb"^\(|^\[\[|\||(?<![<>])&(?!>)", command):
            return False
    return False


def _named_in(script: bytes, functions: Mapping[bytes, bytes]) -> Iterator[bytes]:
    """The functions that the script names, those that they name, and so on."""
    seen: set[bytes] = set()
    texts = [script] if functions else []
    for text in texts:
        for name in sorted((set(_WORD.findall(text)) - seen) & functions.keys()):
            seen.add(name)
            texts.append(functions[name])
            yield functions[name]


def _without_text(code: bytes, *, keeps_code: bool) -> bytes:
    """Drop comments, and all but the expansions of what is quoted or in a here-document.

    With ``keeps_code``, what is quoted for ``trap``, ``eval`` or ``alias`` stays.
    """

    def replace(match: re.Match[bytes]) -> bytes:
        if match["code"] and keeps_code:
            return b"%b;%b;" % (match["code"], match["single"] or match["double"] or b"")
        if match["end"]:
            expanded = b"" if match["quote"] else _expansions(match, "document")
            return b" %b %b" % (expanded, _QUOTED.sub(replace, match["line"]))
        if match["double"]:
            return _expansions(match, "double")
        return match[0] if match[0] == b"$$" else b"" if match["comment"] else b"."

    return _QUOTED.sub(replace, code)


def _expansions(match: re.Match[bytes], group: int | str = 0) -> bytes:
    return b".%b." % b".".join(_EXPANSION.findall(match[group]))
