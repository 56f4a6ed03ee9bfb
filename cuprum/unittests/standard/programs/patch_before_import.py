"""Imports ``cuprum.subprocess`` while the standard module is patched."""

from unittest import mock

from cuprum import scope
from cuprum.unittests.in_program import prepare

prepare()
with mock.patch("subprocess.run") as run, mock.patch("subprocess.Popen"):
    from cuprum import subprocess as ours

    print(ours.check_output(["false"]) is run().stdout)
seen = []
with scope(observe=seen.append):
    print(ours.getoutput("echo real"), bool(seen), ours.Popen(["true"]).wait())
