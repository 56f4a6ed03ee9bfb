"""Fields that the search has forgotten, and a guard that fails when the reducer reads one.

States that differ only in blank fields are visited once. That loses nothing as long as no
transition reads a blank: a step that reads none does the same whatever they held. A blank is
carried from state to state until it is overwritten, so a read on any later step is caught too.
"""

from functools import cache


class _Blank:
    def __repr__(self):
        return "BLANK"

    def __bool__(self):
        raise AssertionError("a blank was taken for true or false")


BLANK = _Blank()
_forbidden = False


def blanker(kind, *names):
    """A function that blanks these fields in a named tuple of this kind."""
    guarded, places = _guarded(kind), [kind._fields.index(name) for name in names]
    for name, place in zip(names, places, strict=True):
        setattr(guarded, name, _guard(f"{kind.__name__}.{name}", place))

    def blank(record):
        values = list(record)
        for place in places:
            values[place] = BLANK
        return tuple.__new__(guarded, values)

    return blank


def without_reading_blanks(function, *args):
    """Call it, and fail if it reads a blank field by name. ``_replace`` may carry one along."""
    global _forbidden
    _forbidden = True
    try:
        return function(*args)
    finally:
        _forbidden = False


def same_but_for_blanks(before, after):
    """Whether nothing was replaced, other than fields that were blank."""
    if after is not before:
        for old, new in zip(before, after, strict=True):
            if old is not new and old is not BLANK:
                return False
    return True


def filled(state):
    """The state with None for each blank, for code outside the reducer to read."""

    def fill(record):
        return record._make(None if value is BLANK else value for value in record)

    tree = state.tree._replace(terminated=())
    return fill(state)._replace(stages=tuple(map(fill, state.stages)), tree=tree)


@cache
def _guarded(kind):
    return type(kind.__name__, (kind,), {"__slots__": ()})


def _guard(name, place):
    def read(record):
        value = record[place]
        if value is BLANK and _forbidden:
            raise AssertionError(f"the reducer reads {name}, which the search has blanked")
        return value

    return property(read)
