"""Submits two runs with the copy of cuprum in the given folder, which lacks the tests."""

import sys


def main(library, place, other_place, *target):
    sys.path[0] = library
    from cuprum import Limits, Retry, Secret, submit

    options = {"env": {"S": Secret("pass word!")}, "limits": Limits(processes=9), "grace": 0}
    submit(list(target), place, retry=Retry(2, 0.3), **options)
    submit(["sh", "-c", "echo $$; exec sleep 40"], other_place)


main(*sys.argv[1:])
