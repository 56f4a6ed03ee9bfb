r"""Lists the ways in which a secret can show up in a program's output.

``matcher.py`` searches for what is listed here. There are two lists, which it combines:

- The *forms* of a secret are the texts that give it away. They are the secret itself, its longer
  lines and words, what other encodings make of those, and the Base64 of the secret and its lines.
- The *spellings* of a character are the ways to write it, such as ``@``, ``%40``, ``\x40`` and
  ``&#64;``. Programs disagree about which characters to escape, but share a few syntaxes for doing
  so. The matcher accepts any spelling at each character of a form, which covers every choice.

A long form is cut into overlapping *pieces*, each of which counts as a form by itself. Their masks
merge into one. The matcher's work for each character, and the amount that a stream holds back, then
have a bound that does not depend on the length of a secret.
"""

import codecs
import json
import os
import re
import string
from binascii import b2a_base64
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from html.entities import html5
from typing import NamedTuple
from urllib.parse import quote, quote_plus

from cuprum._command.quoting import Codec, encode_without_bom, escape

# The forms of a secret

SHORTEST_PART = 6
"""A shorter part of a secret, or a shorter Base64 form, is too likely to turn up by chance."""

PIECE_LENGTH = 64
"""The most characters in one form. ``_pieces`` cuts up any that is longer."""

LONGEST_IN_EVERY_FORM = 8192
"""A longer secret is searched for only as it is written, since all its forms would take seconds to
work out. Most keys and credentials files are shorter than this."""

_COMMON_CODECS = (("utf-8", "replace"), ("latin-1", "strict"))
_WORD = re.compile(r"\S{4}")


class Forms(NamedTuple):
    """The forms of one secret. Base64 ones are separate, since line breaks may interrupt them."""

    plain: frozenset[str]
    base64: frozenset[str]
    literal: frozenset[str] = frozenset()
    """The forms of a very long secret. They are searched for as they are, with no other
    spellings."""
    whole: frozenset[str] = frozenset()
    """The secret and its garbled copies, before they were cut into pieces."""


@lru_cache(4096)
def forms_of(secret: str, codec: Codec) -> Forms:
    """All the forms of a secret, for a run whose output is decoded with ``codec``."""
    whole = frozenset({secret, *_garbled(secret, codec)})
    if len(secret) > LONGEST_IN_EVERY_FORM:
        texts = {line for text in whole for line in _with_lines(text)}
        return Forms(frozenset(), frozenset(), frozenset(_pieces(texts)), whole)
    texts = _with_lines(secret)
    encoded = {data for text in texts for data in _encoded(text, codec[0])}
    base64 = {form for data in encoded for form in _in_base64(data) if _is_long_enough(form)}
    # A shell splits an unquoted secret into words, which are then printed apart, or joined again by
    # single spaces.
    texts |= {" ".join(text.split()) for text in texts} | {*filter(_is_long_enough, secret.split())}
    if codecs.lookup(codec[0]).name not in ("utf-8", "ascii", "iso8859-1"):
        texts |= {each for text in texts for each in _quoted(text)}
    encoded = {data for text in texts for data in _encoded(text, codec[0])}
    # A lone surrogate stands for one byte, so these let each byte have an escape of its own.
    bytewise = {data.decode("ascii", "surrogateescape") for data in encoded}
    garbled = {each for text in texts for each in _garbled(text, codec)}
    # Latin-1 counts whatever the codec is. Arguments are first masked without one, and if that hid
    # only the ASCII words of a garbled secret, the rest could no longer be recognised.
    garbled |= {data.decode("latin-1") for data in encoded}
    plain = frozenset(_pieces(texts | bytewise | garbled))
    return Forms(plain, frozenset(_pieces(base64)), whole=whole)


def _with_lines(text: str) -> set[str]:
    """The text, the text stripped, and each of its longer lines stripped.

    Programs trim and re-wrap what they echo, so a line has to be found without its neighbours.
    """
    return {text, text.strip(), *map(str.strip, filter(_is_long_enough, text.splitlines()))}


def _is_long_enough(text: str) -> bool:
    """Whether the text, without its white space, is too long to turn up by chance."""
    return sum(map(len, text.split())) >= SHORTEST_PART


def _encoded(text: str, encoding: str) -> Iterator[bytes]:
    """The text as bytes: as an argument is encoded, in UTF-8, and in the run's encoding."""
    with suppress(UnicodeError):
        yield os.fsencode(text)
    for each in ("utf-8", encoding):
        yield from (data.encode("latin-1") for data in as_bytes([text], each))


def _garbled(text: str, codec: Codec) -> Iterator[str]:
    """The text as we would read it, if a child echoed it and we decoded that with another codec."""
    for encoding, errors in {*_COMMON_CODECS, (codec[0], "replace"), codec}:
        with suppress(UnicodeError):
            yield os.fsencode(text).decode(encoding, errors)


def _quoted(text: str) -> set[str]:
    """The text in the commonest quotings, for encodings in which spellings are not enough.

    UTF-7 encodes a backslash together with its neighbours, and GBK may read one as the second half
    of a character. An escape then cannot be recognised by itself. So the whole text has to be
    escaped first, and encoded or garbled afterwards.
    """
    data = text.encode(errors="surrogatepass")
    quoted = {
        text,
        text.replace("'", "'\"'\"'"),  # shlex.quote
        text.replace("'", "'\\''"),  # set -x
        re.sub(r'(\\*)"', r'\1\1\\"', text),  # A command line on Windows
        re.sub(r'["$`\\]', r"\\\g<0>", text),  # A shell's double quotes
        re.sub(r"""[][ !"$&'()*,;<>?\\^`{|}]""", r"\\\g<0>", text),  # printf %q
        re.escape(text),
        *(json.dumps(text, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)),
        *(quote(data), quote(data, safe=""), quote_plus(data)),
    }
    # Whether ``repr`` escapes a single quote depends on the text around it.
    literals = {show(f'"{each}')[2:-1] for each in quoted for show in (repr, ascii)}
    with suppress(UnicodeError):
        literals |= {repr(b'"' + os.fsencode(each))[3:-1] for each in quoted}
    return quoted | literals | {each.replace("\\'", "'") for each in literals}


def _in_base64(data: bytes) -> Iterator[str]:
    """The Base64 texts that give the data away, even if it was encoded as part of something longer.

    Base64 takes three bytes at a time, so the digits depend on which of three offsets the data
    starts at. A digit holds six bits. A digit that also holds bits of a neighbouring byte is
    unknown, and is left out. Where nothing follows the data, the last digit and the padding are
    known as well. Each text is given in both the standard and the URL-safe alphabet.
    """
    for offset in range(3):
        digits = b2a_base64(bytes(offset) + data, newline=False).decode()
        start, end = (8 * offset + 5) // 6, 8 * (offset + len(data)) // 6
        for form in (digits[start:end], digits[start:], digits[start:].rstrip("=")):
            yield from (form, form.replace("+", "-").replace("/", "_"))


def _pieces(forms: Iterable[str]) -> Iterator[str]:
    """Cut the long forms into overlapping pieces of at most ``PIECE_LENGTH`` characters."""
    for form in filter(None, forms):
        start = 0
        while len(form) - start > PIECE_LENGTH:
            yield form[start : start + PIECE_LENGTH]
            # If a piece started with a blank, a stream would hold back the end of every line or
            # prompt. So the next one starts at a word, about half-way through this one.
            start += PIECE_LENGTH * 3 // 8
            if word := _WORD.search(form, start, start + PIECE_LENGTH // 4):
                start = word.start()
        yield form[start:]


# The spellings of a character

ESCAPE_STARTS = frozenset("\\%&'\"+\r")
"""Every spelling of a character, apart from the character itself, starts with one of these."""

QUOTE_SPLICES = ("''", "'$'", "'\"", "\"'")
r"""Where a shell word changes its kind of quotes, as in ``'a'$'\t''b'``. They spell nothing."""

ESCAPED_LINE_BREAKS = ("\\n", "\\r\\n", "%0A", "%0a")
"""How the line breaks of wrapped Base64 look inside a string literal or a URL."""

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
    """A table for ``str.translate``, which replaces each of the characters as ``spell`` says."""
    return {ord(character): spell(character) for character in characters}


_CONTROLS = _table("\t\n\v\f\r", escape)
_HTML = str.maketrans({"&": "&amp;", '"': "&quot;", "<": "&lt;", ">": "&gt;"})
_RESERVED_IN_URLS = string.punctuation + string.whitespace

# Escaped text is often escaped again, as when JSON is shown by ``repr``. The second pass changes
# the punctuation of the first, so ``\n`` becomes ``\\n`` and ``%40`` becomes ``%2540``. Each table
# below is what one kind of second pass does.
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
    """Every way to write the character, sorted. For ``encoding``, see :func:`as_bytes`."""
    return with_further_escapes((character, *_escapes(character)), encoding)


@lru_cache(64)
def with_further_escapes(texts: tuple[str, ...], encoding: str | None) -> tuple[str, ...]:
    """The texts, and what becomes of them if they are escaped once or twice more.

    The first further pass may use any syntax, and the second is that of a string literal. The
    result is sorted. With an ``encoding``, each text is encoded as :func:`as_bytes` does it.
    """
    found = set(texts)
    for tables in (_SECOND_PASSES, _STRING_LITERALS):
        found |= {text.translate(table) for text in found for table in tables}
    return tuple(sorted(found if encoding is None else set(as_bytes(found, encoding))))


def as_bytes(texts: Iterable[str], encoding: str) -> Iterator[str]:
    """Encode each text, and give it as a string with one Latin-1 character for each byte.

    That lets the same matcher code search bytes. A text that cannot be encoded is skipped.
    """
    for text in texts:
        with suppress(UnicodeError):
            if encoding == "utf-8":
                yield text.encode(errors="surrogateescape").decode("latin-1")
            else:
                # Skip a text that the encoding cannot hold, which would become "?" below.
                text.encode(encoding)
                yield encode_without_bom(text, encoding).decode("latin-1")


def _escapes(character: str) -> Iterator[str]:
    """The character as one pass of escaping may write it, in each syntax that we know."""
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
    """Format the numbers with the template, once in lower-case hexadecimal and once in upper."""
    for each in (template, template.replace("x}", "X}")):
        yield "".join(map(each.format, numbers))


@cache
def _entities() -> dict[str, list[str]]:
    """The named HTML entities for each character, such as ``&amp;`` for ``&``."""
    entities = defaultdict(list)
    for name, character in html5.items():
        if name.endswith(";"):
            entities[character].append(f"&{name}")
    return entities
