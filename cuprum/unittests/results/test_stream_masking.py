"""Masking a stream gives the same bytes however it is split into reads."""

import random
import re
from itertools import pairwise

import pytest

from cuprum._command import masking
from cuprum._command.masking import StreamMasker
from cuprum._command.quoting import byte_forms


def masked_whole(data, forms, shortest_part):
    """The rule, stated slowly: mark each byte of each form, and put one mask for each run."""
    hidden = bytearray(data)
    for start in range(len(data)):
        for form in forms:
            found = data[start : start + len(form)]
            if found == form or (form.startswith(found) and len(found) >= shortest_part):
                hidden[start : start + len(found)] = bytes(len(found))
    return re.sub(b"\0+", b"***", hidden)


@pytest.mark.parametrize("seed", range(4))
def test_any_split_gives_what_masking_the_whole_does(seed):
    rng = random.Random(seed)

    def text(longest):
        return "".join(rng.choices("aaabb'ä\n", k=rng.randint(0, longest)))

    for _ in range(150):
        secrets, cut = {text(9) for _ in range(rng.randint(1, 3))}, rng.random() < 0.5
        forms = sorted({form for secret in secrets for form in byte_forms(secret, "utf-8")})
        pieces = [*forms, *(form[:-1] for form in forms), *(text(4).encode() for _ in range(20))]
        data = b"".join(rng.choices(pieces, k=6))
        splits = sorted(rng.choices(range(len(data) + 1), k=rng.choice([0, 3, 40])))
        masker, given = StreamMasker(secrets), b""
        for start, end in pairwise([0, *splits, len(data)]):
            given += masker.feed(data[start:end])
            endings = (data[n:end] for n in range(end + 1))
            could_grow = (e for e in endings if any(f != e and f.startswith(e) for f in forms))
            assert masker._held == next(could_grow, b"")
        given += masker.flush(cut=cut)
        assert given == masked_whole(data, forms, 1 if cut else 6), (secrets, data, splits)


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


def test_an_endless_run_of_overlapping_secrets_is_not_searched_again_and_again(monkeypatch):
    searched, search = [], masking._whole_forms
    monkeypatch.setattr(
        masking, "_whole_forms", lambda data, forms: searched.append(data) or search(data, forms)
    )
    masker = StreamMasker(["aaaa"])
    assert b"".join(masker.feed(b"a" * 10) for _ in range(1000)) + masker.flush() == b"***"
    assert max(map(len, searched)) == 13
