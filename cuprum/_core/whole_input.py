"""Whether closing a process's ``writer()`` means that its input is whole.

A ``with`` block of a wrapper does not pass its exception on to the file beneath. All that the file
can know is whether a new exception was being handled when it was written to or closed.

Most wrappers close the file, so closing during an exception gives them away. Those for archives and
compression leave it open. They only write a trailer, which is worse, since it makes half an input
look whole. An ``except`` clause that writes a default value looks just the same to the file, and
must go on working. So a last write during an exception counts only against such a format.
"""

_SIGNATURES = (
    b"\x1f\x8b",  # gzip
    b"BZh",  # bzip2
    b"\xfd7zXZ\0",  # xz
    b"\x28\xb5\x2f\xfd",  # Zstandard
    b"PK\x03\x04",  # zip
)
_TAR_SIGNATURE, _TAR_SIGNATURE_OFFSET = b"ustar", 257


def begins_an_archive(first_write: bytes) -> bool:
    """Whether it is in a format that a wrapper of the standard library finishes on its way out."""
    is_tar = first_write.startswith(_TAR_SIGNATURE, _TAR_SIGNATURE_OFFSET)
    return is_tar or first_write.startswith(_SIGNATURES)


def is_whole(*, closed_in_exception: bool, is_archive: bool, last_write_in_exception: bool) -> bool:
    return not (closed_in_exception or (is_archive and last_write_in_exception))
