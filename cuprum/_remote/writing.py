"""Makes the command of ``Via.write_file``, whose program is ``write_file.sh``."""

from cuprum._command import arguments
from cuprum._command.arguments import PathArg
from cuprum._command.command import Command, shell, with_spec
from cuprum._command.via import Via, quote_remote_path
from cuprum._host.shell_code import load_shell_code

_SCRIPT = load_shell_code(__file__, "write_file.sh").decode()


def write_file(via: Via, path: PathArg, mode: int | None) -> Command:
    """Messages and traces show what a person would type, as they do for a local atomic file."""
    name = arguments.path("path", path)
    if name in ("", "~") or name.endswith("/"):
        raise ValueError(f"path must name a file, not {name!r}")
    if mode is not None and (type(mode) is not int or not 0 <= mode <= 0o7777):
        raise ValueError(f"mode must be an int of at most 0o7777, such as 0o640; not {mode!r}")
    octal, quoted = "" if mode is None else f"{mode:03o}", quote_remote_path(name)
    shown = f"cat > {quoted}" + (f" && chmod {octal} {quoted}" if octal else "")
    command = shell(_SCRIPT, name, octal, pipefail=False, via=via)
    return with_spec(command, shown=("/bin/sh", "-c", shown, "sh"), needs_input=True)
