r"""The ways in which programs write one character.

Programs disagree about which characters to escape, but they share a few syntaxes for doing so. So
we list the spellings of each character, such as ``@``, ``%40``, ``\x40`` and ``&#64;``, and the
matcher accepts any of them at each place. That covers every choice of characters.

Escaped text is often escaped again, as when JSON is shown by ``repr``. The second pass changes the
punctuation of the first, so ``\n`` becomes ``\\n`` and ``%40`` becomes ``%2540``.
"""

import string
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from html.entities import html5

from cuprum._command.quoting import encode_without_bom, escape

ESCAPE_STARTS = frozenset("\\%&'\"+\r")
"""Every spelling of a character, apart from the character itself, starts with one of these."""

QUOTE_SPLICES = ("''", "'$'", "'\"", "\"'")
r"""Where a shell word changes its kind of quotes, as in ``'a'$'\t''b'``. They spell nothing."""

ESCAPED_LINE_BREAKS = ("\\n", "\\r\\n", "%0A", "%0a")

_SPECIAL_SPELLINGS = {
    "\0": ["\\0"],
    "\a": ["\\a"],
    "\b": ["\\b"],
    "\t": ["\\t"],
    "\n": ["\\n", "\r\n"],  # A terminal adds the carriage return.
    "\v": ["\\v"],
    "\f": ["\\f"],
    "\r": ["\\r"],
    "\x1b": ["\\e", "\\E"],
    " ": ["+"],
    "!": ["'\\!'"],
    '"': ['""'],
    "'": ["'\\''", "'\"'\"'", "''"],
}


def _table(characters: str, spell: Callable[[str], str]) -> dict[int, str]:
    return {ord(character): spell(character) for character in characters}


_CONTROLS = _table("\t\n\v\f\r", escape)
_HTML = str.maketrans({"&": "&amp;", '"': "&quot;", "<": "&lt;", ">": "&gt;"})
_RESERVED_IN_URLS = string.punctuation + string.whitespace

_STRING_LITERALS = [_CONTROLS | _table(special, "\\{}".format) for special in ("\\", "\\'", '\\"')]
_SECOND_PASSES = [
    *_STRING_LITERALS,
    _CONTROLS,
    _table("\\'\"$`", "\\{}".format),
    _table("\\'\"$&;{}! ", "\\{}".format),  # printf %q
    _table("'", lambda _: "'\\''"),
    _table("'", lambda _: "'\"'\"'"),
    _table("&", lambda _: "\\u0026"),  # Go's JSON
    _table(_RESERVED_IN_URLS, lambda character: f"%{ord(character):02X}"),
    _table(_RESERVED_IN_URLS, lambda character: f"%{ord(character):02x}"),
    _HTML,
    _HTML | {ord("'"): "&#39;"},
    _HTML | {ord("'"): "&#x27;"},
]


@lru_cache(4096)
def spellings(character: str, encoding: str | None) -> tuple[str, ...]:
    """Every way to write the character, in the form that :func:`with_further_escapes` gives."""
    return with_further_escapes((character, *_escapes(character)), encoding)


@lru_cache(64)
def with_further_escapes(texts: tuple[str, ...], encoding: str | None) -> tuple[str, ...]:
    """The texts, escaped once more in any syntax, and then again as a string literal.

    The result is sorted. Given an ``encoding``, it is of bytes, each as a Latin-1 character.
    """
    found = set(texts)
    for tables in (_SECOND_PASSES, _STRING_LITERALS):
        found |= {text.translate(table) for text in found for table in tables}
    return tuple(sorted(found if encoding is None else set(as_bytes(found, encoding))))


def as_bytes(texts: Iterable[str], encoding: str) -> Iterator[str]:
    """Each text that the encoding can hold, with a Latin-1 character for each of its bytes."""
    for text in texts:
        with suppress(UnicodeError):
            if encoding == "utf-8":
                yield text.encode(errors="surrogateescape").decode("latin-1")
            else:
                # Skip a text that the encoding cannot hold, which would become "?" below.
                text.encode(encoding)
                yield encode_without_bom(text, encoding).decode("latin-1")


def _escapes(character: str) -> Iterator[str]:
    yield from _SPECIAL_SPELLINGS.get(character, ())
    yield from _entities().get(character, ())
    if character.isascii() and not character.isalnum():
        yield "\\" + character

    code = ord(character)
    yield from (f"&#{code};", f"&#{code:03};")
    for template in ("&#x{:x};", "&#x{:02x};", "\\U{:08x}", "\\u{{{:x}}}", "\\x{{{:x}}}"):
        yield from _in_both_cases(template, [code])

    utf16 = character.encode("utf-16-be", "surrogatepass")
    units = [int.from_bytes(utf16[start : start + 2]) for start in range(0, len(utf16), 2)]
    for template in ("\\u{:04x}", "%u{:04x}"):
        yield from _in_both_cases(template, units)

    for codec in (("utf-8", "surrogatepass"), ("utf-8", "surrogateescape"), ("latin-1", "strict")):
        with suppress(UnicodeError):
            for template in ("%{:02x}", "\\x{:02x}", "\\{:03o}", "\\{:o}"):
                yield from _in_both_cases(template, [*character.encode(*codec)])


def _in_both_cases(template: str, numbers: list[int]) -> Iterator[str]:
    for each in (template, template.replace("x}", "X}")):
        yield "".join(map(each.format, numbers))


@cache
def _entities() -> dict[str, list[str]]:
    entities = defaultdict(list)
    for name, character in html5.items():
        if name.endswith(";"):
            entities[character].append(f"&{name}")
    return entities
