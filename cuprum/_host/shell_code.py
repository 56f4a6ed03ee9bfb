"""Reads the shell code that cuprum ships in ``.sh`` and ``.bash`` files.

Call :func:`load_shell_code` as your module is imported, and keep the result in a constant. Later
the file may be out of reach: a deploy may have removed or replaced cuprum, or the program may have
changed user, or run out of descriptors.
"""

import os


def load_shell_code(module_file: str, *path: str) -> bytes:
    """The code of the file at ``path``, relative to the module whose ``__file__`` is given.

    Indentation, blank lines and whole-line comments are left out, so that explanations cost a shell
    no time. This goes line by line, and knows nothing of quoting. So a file must have no
    here-document or string in which those matter, and no comment after a line that ends in ``\\``.
    """
    # The loader of our own module can also read from a zip file. ``importlib.resources`` would do
    # the same, but is slow to import.
    file = os.path.join(os.path.dirname(module_file), *path)
    lines = map(bytes.strip, __spec__.loader.get_data(file).splitlines())  # type: ignore[union-attr]
    return b"\n".join(line for line in lines if line and not line.startswith(b"#"))
