"""The command line: a transparent wrapper for shell scripts and CI steps."""

from cuprum._cli.wrapper import main

__all__ = ["main"]
