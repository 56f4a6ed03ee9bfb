"""When closing a ``writer()`` counts as the end of a whole input."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import pytest

from cuprum._core.whole_input import begins_an_archive, is_whole


def zipped():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("name", "text")
    return file.getvalue()


@pytest.mark.parametrize(
    "first_write",
    [
        gzip.compress(b"text"),
        bz2.compress(b"text"),
        lzma.compress(b"text"),
        tarfile.TarInfo("name").tobuf(),
        zipped(),
    ],
    ids=["gzip", "bz2", "xz", "tar", "zip"],
)
def test_what_the_standard_wrappers_write_first_begins_an_archive(first_write):
    assert begins_an_archive(first_write)


@pytest.mark.parametrize("first_write", [b"", b"id,name\n", b"ustar", b"x\x1f\x8b"])
def test_a_signature_counts_only_in_its_place(first_write):
    assert not begins_an_archive(first_write)


@pytest.mark.parametrize(
    ("closed_in_exception", "is_archive", "last_write_in_exception", "whole"),
    [
        (False, False, False, True),
        (False, True, False, True),
        (False, False, True, True),
        (False, True, True, False),
        (True, False, False, False),
    ],
)
def test_the_rule(closed_in_exception, is_archive, last_write_in_exception, whole):
    assert whole is is_whole(
        closed_in_exception=closed_in_exception,
        is_archive=is_archive,
        last_write_in_exception=last_write_in_exception,
    )
