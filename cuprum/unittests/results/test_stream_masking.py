"""Masking a stream gives the same bytes however it is split into reads."""

import base64
import html.entities
import os
import random
import re
import tracemalloc
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuprum import Secret, cmd
from cuprum._command import matcher
from cuprum._command.secret_forms import ESCAPE_STARTS, QUOTE_SPLICES, spellings
from cuprum._command.secrets import StreamMasker, mask
from cuprum.unittests.support import sizes

quick = settings(derandomize=True, deadline=None, max_examples=150)
splits = st.lists(st.integers(0, 300), max_size=30)


def streamed(data, secrets, splits=(), cut=False):
    masker = StreamMasker(secrets)
    reads = [data[start:end] for start, end in pairwise([0, *sorted(splits), None])]
    return b"".join(map(masker.feed, reads)) + masker.flush(cut=cut)


def masked_slowly(data, secrets, shortest_part):
    """The rule for plain text: mark each byte of each secret, and put one mask for each run."""
    hidden = bytearray(data)
    for start in range(len(data)):
        for secret in map(str.encode, secrets):
            found = data[start : start + len(secret)]
            if found == secret or (secret.startswith(found) and len(found) >= shortest_part):
                hidden[start : start + len(found)] = bytes(len(found))
    return re.sub(b"\0+", b"***", hidden)


@quick
@given(st.sets(st.text(".:", min_size=1, max_size=9), max_size=3), st.text(".: "), splits)
def test_overlapping_secrets_are_masked_by_the_rule(secrets, text, splits):
    data = text.join(["", *sorted(secrets), ""]).encode()
    for cut, shortest_part in ((True, 1), (False, 6)):
        assert streamed(data, secrets, splits, cut) == masked_slowly(data, secrets, shortest_part)


def escapes_of(character):
    data, code = character.encode(), ord(character)
    name = html.entities.codepoint2name.get(code)
    return [
        character,
        *("".join(map(each.format, data)) for each in ("%{:02x}", "%{:02X}", "\\{:03o}")),
        "".join(map("\\x{:02x}".format, data)),
        "\\u" + character.encode("utf-16-be").hex(" ", 2).replace(" ", "\\u"),
        ascii(character)[1:-1],
        urllib.parse.quote_plus(character),
        f"&#x{code:X};",
        f"&{name};" if name else f"&#{code};",
    ]


@quick
@given(
    st.text(st.sampled_from("aZ0 \n\\%&'\"+/;äÿ€😀"), min_size=1, max_size=90),
    st.randoms(use_true_random=True),
    st.sampled_from([str, lambda text: text.replace("\\", "\\\\").replace('"', '\\"')]),
    splits,
)
def test_each_character_may_have_an_escape_of_its_own(secret, rng, escaped_again, splits):
    text = "(" + escaped_again("".join(rng.choice(escapes_of(each)) for each in secret)) + ")"
    assert mask(text, {secret}) == "(***)"
    assert streamed(text.encode(), {secret}, splits) == b"(***)"


@quick
@given(st.binary(min_size=5, max_size=99), st.integers(0, 60), st.booleans(), splits)
def test_wrapped_base64_is_masked_across_reads(secret, offset, url_safe, splits):
    data = base64.encodebytes(bytes(offset) + b"\xff" + secret).replace(b"\n", b"\r\n")
    if url_safe:
        data = data.replace(b"+", b"-").replace(b"/", b"_")
    secrets = {secret.decode(errors="surrogateescape")}
    shown = streamed(data, secrets, splits)
    assert shown == streamed(data, secrets)
    assert re.fullmatch(rb"A*[^*]{0,2}\*\*\*", re.sub(rb"[\r\n]", b"", shown))


@quick
@given(st.lists(st.sampled_from([*"\\%'\"ab\n", "%5c", "\\x61", "&amp;", "25"])), splits)
def test_ambiguous_text_gives_the_same_however_it_is_split(pieces, splits):
    data, secrets = "".join(pieces).encode(), {"a\\", "%a", "b'\"", "\\\\&"}
    assert streamed(data, secrets, splits) == streamed(data, secrets)


def test_the_shortcut_for_plain_characters_misses_no_escape():
    for character in [*map(chr, range(256)), "😀", "\udcff"]:
        assert {each[0] for each in spellings(character, None)} <= {character, *ESCAPE_STARTS}


def test_only_what_could_become_a_secret_is_held_back():
    masker = StreamMasker(["hunter2"])
    reads = [b"prompt> ", b"a hun", b"gry hunt", b"er2", b" h"]
    assert [*map(masker.feed, reads), masker.flush()] == [
        *[b"prompt> ", b"a ", b"hungry ", b"***", b" ", b"h"]
    ]


def test_a_secret_that_is_added_counts_from_the_next_read():
    secrets = set()
    masker = StreamMasker(secrets)
    assert masker.feed(b"one two ") == b"one two "
    secrets.add("one")
    assert masker.feed(b"one two o") == b"*** two "
    secrets.add("other")
    assert masker.feed(b"ther") == b"***"


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-32-be", "utf-8-sig"])
def test_the_stream_stays_in_its_encoding(encoding):
    masker = StreamMasker(["pä'ss"], encoding)
    data = "a pä'ss, or 'pä'\\''ss'.".encode(encoding)
    given = b"".join(masker.feed(bytes([byte])) for byte in data) + masker.flush()
    assert given.decode(encoding) == "a ***, or '***'."


@pytest.mark.parametrize("encoding", ["gbk", "cp037"])
def test_an_escape_that_the_wrong_encoding_has_garbled(encoding):
    garbled = 'a€\\"b'.encode().decode(encoding, "replace")
    assert mask(garbled, {'a€"b'}, (encoding, "replace")) == "***"


def test_an_escape_is_held_back_only_while_it_could_spell_a_secret():
    masker = StreamMasker(["hunter2"])
    assert [*map(masker.feed, [b"5%", b" h%7", b"4"])] == [b"5", b"% ", b"h%74"]


def test_the_end_of_an_ordinary_line_is_never_held_back():
    rng = random.Random(0)
    key = "\n".join(rng.randbytes(11).hex() + " x" for _ in range(200))
    masker = StreamMasker([key, *(rng.randbytes(9).hex() for _ in range(200))])
    lines = [b"step %c\n" % code for code in range(ord("A"), ord("Z"))] + [b"Password: "]
    assert [*map(masker.feed, lines)] == lines


@pytest.mark.parametrize("character", ["a", "\\", "'", "%"])
def test_a_long_run_of_one_character_is_passed_on_as_it_comes(character):
    innocent, run = StreamMasker([character * 20 + "b"]), character.encode() * 1000
    assert len(b"".join(innocent.feed(run) for _ in range(50))) > 49_000
    guilty = StreamMasker([character * 8000])
    assert b"".join(guilty.feed(run) for _ in range(50)) + guilty.feed(b".") == b"***."


def test_a_long_secret_is_not_held_back_whole():
    secret = random.Random(0).randbytes(5000).hex()
    masker = StreamMasker([secret])
    reads = [b"<" + secret[:100].encode(), secret[100:].encode() + b">"]
    assert [*map(masker.feed, reads)] == [b"<***", b">"]


def test_memory_is_bounded_and_forgetting_loses_no_secret(monkeypatch):
    monkeypatch.setattr(matcher, "_BUDGET_BYTES", 100_000)
    rng = random.Random(0)
    secrets = sorted(rng.randbytes(20).hex() for _ in range(100))
    masker = StreamMasker(secrets)
    masker.feed(secrets[0].encode() + b" ")  # This also forgets what earlier tests left.
    tracemalloc.start()
    try:
        assert {masker.feed(f"({secret})".encode()) for secret in secrets} == {b"(***)"}
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 500_000


def test_threads_share_a_matcher_while_it_forgets(monkeypatch):
    monkeypatch.setattr(matcher, "_BUDGET_BYTES", 50_000)
    rng = random.Random(1)
    secrets = [rng.randbytes(20).hex() for _ in range(100)]
    with ThreadPoolExecutor(4) as pool:
        shown = set(pool.map(mask, [" ".join(secrets)] * 4, [secrets] * 4))
    assert shown == {" ".join(["***"] * 100)}


def written_somehow(secret, rng):
    """The secret or a part of it: as it is, in escapes, or in Base64 that may be wrapped."""
    secret = secret[: rng.choice([None, None, rng.randrange(1, 9)])]
    data = bytes(rng.randrange(60)) + secret.encode(errors="surrogateescape")
    wrapped = base64.encodebytes(data).decode()
    mixed = [
        rng.choice(
            [each, each, each + rng.choice(QUOTE_SPLICES), rng.choice(spellings(each, None))]
        )
        for each in secret[:40]
    ]
    ending = rng.choice(["\n", "\r\n", "\r", "\\n", "%0A"])
    # This puts the line break within a few digits of where the secret's Base64 begins.
    early = base64.encodebytes(bytes(rng.randrange(53, 57)) + data.lstrip(b"\0")).decode()
    base64s = [each.replace("\n", ending) for each in (wrapped, early)]
    return rng.choice([secret, secret[len(secret) // 3 :], "".join(mixed), *base64s])


@pytest.mark.timeout(900)  # The large size takes 100 s on an idle core.
@sizes("rounds", 8, 200)
@pytest.mark.parametrize("encoding", [None, "utf-8", "latin-1", "utf-16-le"])
def test_skipping_changes_nothing_that_a_scan_finds(monkeypatch, encoding, rounds):
    rng, codec, found = random.Random(0), (encoding or "utf-8", "replace"), 0
    for _ in range(rounds):
        alphabet = rng.choice(["abcXYZ019", "ab\\%&'\"+/ \n", "aä€😀%"])
        lengths = rng.choices([1, 3, 8, 8, 30, 30, 1500, 9000], k=rng.randint(1, 3))
        secrets = ["".join(rng.choices(alphabet, k=length)) for length in lengths]
        pieces = []
        for _ in range(20):
            pieces += "." * rng.randrange(300), written_somehow(rng.choice(secrets)[:2000], rng)
        text = "".join(pieces)
        text = text.encode(encoding, "replace").decode("latin-1") if encoding else text
        cuts = [0, *sorted(rng.choices(range(len(text)), k=8)), len(text)]
        reads = [(text[start:end], text[:start][-61:]) for start, end in pairwise(cuts)]

        def scans(block, threshold, secrets=secrets, reads=reads):
            monkeypatch.setattr(matcher, "_BLOCK", block)
            monkeypatch.setattr(matcher, "_WORTH_A_PATTERN", threshold)
            fresh = matcher.Matcher(frozenset(secrets), codec, binary=bool(encoding))
            return [fresh.scan(*read) for read in reads]

        with_skipping, without = scans(128, 0), scans(10**9, 10**9)
        assert with_skipping == without
        found += sum(len(spans) for spans, _ in without)
    assert found > 5 * rounds


@pytest.mark.parametrize("signs", [b"+/", b"-_"])
@pytest.mark.parametrize("digits", [1, 2, 3])
def test_skipping_misses_no_base64_that_is_wrapped_just_after_a_sign(signs, digits):
    secret = b"\xfb\xff\xfehunter222"
    encoded, log = base64.b64encode(secret, signs), b"copied output.tar\n" * 10_000
    wrapped = b"A" * 60 + encoded[:digits] + b"\n" + encoded[digits:]
    assert streamed(log + wrapped + b" " + log, {os.fsdecode(secret)}) == (
        log + b"A" * 60 + b"*** " + log
    )


def test_the_automaton_reads_little_of_a_long_output(monkeypatch):
    read = []
    monkeypatch.setattr(matcher, "with_wraps_marked", lambda text, _: read.append(text) or text)
    log = b"copied build/output.tar to the mirror\n" * 10_000
    assert streamed(log + b"hunter22" + log, {"hunter22"}) == log + b"***" + log
    binary = random.Random(0).randbytes(100_000)
    assert streamed(b"<" + binary + b">", {os.fsdecode(binary)}) == b"<***>"
    assert len("".join(read).replace("\n", "")) < 5000


COLOURED = b"a \x1b[01;31m\x1b[Khun\x1b[m\x1b[Kter2 b\x1b[1mhunt\x1b[0my\n"


def test_a_secret_that_colour_codes_split_is_masked_and_its_colour_still_ends():
    expected = b"a \x1b[01;31m\x1b[K***\x1b[m b\x1b[1mhunt\x1b[0my\n"
    for splits in [range(len(COLOURED)), *([cut] for cut in range(len(COLOURED)))]:
        assert streamed(COLOURED, {"hunter2"}, splits) == expected
    assert streamed(b"hu\x1b[mn\x1b[", {"hunter2"}, cut=True) == b"***\x1b[m\x1b["


def test_endless_escape_sequences_are_not_held_back():
    masker = StreamMasker(["hunter2"])
    assert len(masker.feed(b"h") + masker.feed(b"\x1b[m" * 2000)) == 6001


def test_grep_cannot_colour_a_secret_into_view(run, capsys):
    lines, grep = [], cmd("grep", "--color=always", "nte")
    run(grep, input="key=" + Secret("hunter2") + "\n", echo=True, on_line=lines.append)
    assert [capsys.readouterr().out] == [f"{line}\n" for line in lines]
    assert lines == ["key=***\x1b[01;31m\x1b[m"]
