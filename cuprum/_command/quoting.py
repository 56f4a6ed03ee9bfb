"""The forms that a piece of text takes on its way into a message: quoted, escaped or re-encoded."""

import codecs
import os
import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import TypeAlias

from cuprum._host.interrupts import ignoring

Codec: TypeAlias = tuple[str, str]
"""An encoding and an error handler."""

_JSON_ESCAPES = dict(zip('"\\\b\f\n\r\t', '"\\bfnrt', strict=True))


def escape(text: str) -> str:
    """Control characters spelt out, so that text can neither forge a line nor drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


@lru_cache(256)
def text_forms(text: str, codec: Codec) -> frozenset[str]:
    """Each line also counts by itself, as programs trim and re-wrap what they echo."""
    forms = _quoted_by_a_program(text)
    forms |= {decoded for form in forms for decoded in _decoded(form, codec)}
    return frozenset(forms.union(*map(_quoted_by_python, forms), map(escape, forms)) - {""})


@lru_cache(256)
def byte_forms(text: str, encoding: str) -> frozenset[bytes]:
    """As an argument is encoded, as most programs write, and in the run's encoding."""
    forms = _quoted_by_a_program(text)
    forms = forms.union(*map(_quoted_by_python, forms))
    return frozenset({data for form in forms for data in _encoded(form, encoding)} - {b""})


def without_mark(text: str, encoding: str) -> bytes:
    """As it is encoded in the middle of a stream, with no byte-order mark."""
    encoder = codecs.getincrementalencoder(encoding)("replace")
    encoder.encode("")
    return encoder.encode(text, final=True)


def _encoded(text: str, encoding: str) -> Iterator[bytes]:
    with ignoring(UnicodeError):
        yield os.fsencode(text)
    with ignoring(UnicodeError):
        yield text.encode(errors="surrogateescape")
    with ignoring(UnicodeError):
        text.encode(encoding)  # A row of question marks is no form of it.
        yield without_mark(text, encoding)


def _decoded(text: str, codec: Codec) -> Iterator[str]:
    """What we read when a child that was given the text writes the same bytes back."""
    for encoding, errors in {("utf-8", "replace"), (codec[0], "replace"), codec}:
        with ignoring(UnicodeError):
            yield os.fsencode(text).decode(encoding, errors)


def _quoted_by_a_program(text: str) -> set[str]:
    pieces = {text, *map(str.strip, text.splitlines())}
    return pieces | {quote(piece) for piece in pieces for quote in _QUOTINGS}


def _quoted_by_python(text: str) -> set[str]:
    """Whether ``repr`` escapes a single quote depends on the text around it."""
    shown = [repr(f'"{text}')[2:-1], ascii(f'"{text}')[2:-1]]
    with ignoring(UnicodeError):
        shown.append(repr(b'"' + os.fsencode(text))[3:-1])
    return {*shown, *(each.replace("\\'", "'") for each in shown)}


def _in_json(special: str, text: str) -> str:
    def escaped(found: re.Match[str]) -> str:
        if found[0] in _JSON_ESCAPES:
            return f"\\{_JSON_ESCAPES[found[0]]}"
        units = divmod(ord(found[0]) - 0x10000, 0x400)
        codes = [ord(found[0])] if units[0] < 0 else [0xD800 + units[0], 0xDC00 + units[1]]
        return "".join(f"\\u{code:04x}" for code in codes)

    return re.sub(special, escaped, text)


def _in_url(kept: str, space: str, text: str) -> str:
    def escaped(found: re.Match[str]) -> str:
        data = found[0].encode(errors="surrogatepass")
        return space if data == b" " else "".join(f"%{byte:02X}" for byte in data)

    return re.sub(f"[^A-Za-z0-9_.~{kept}-]", escaped, text)


def _backslashed(special: str, text: str) -> str:
    return re.sub(special, r"\\\g<0>", text)


_QUOTINGS: tuple[Callable[[str], str], ...] = (
    lambda text: text.replace("'", "'\"'\"'"),  # shlex.quote
    lambda text: text.replace("'", "'\\''"),  # set -x
    lambda text: re.sub(r'(\\*)"', r'\1\1\\"', text),  # A command line on Windows
    partial(_backslashed, r'["$`\\]'),  # A shell's double quotes
    partial(_backslashed, r"""[][ !"$&'()*,;<>?\\^`{|}]"""),  # printf %q
    re.escape,
    partial(_in_json, r'["\\\x00-\x1f]'),
    partial(_in_json, r'["\\]|[^ -~]'),
    partial(_in_url, "", "%20"),
    partial(_in_url, "/", "%20"),
    partial(_in_url, "", "+"),
)
