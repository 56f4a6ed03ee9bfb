"""What a person at a terminal would do by themselves: let it answer queries, and wait for a prompt
to be ready before they type."""

from cuprum._core import prompts
from cuprum._engine.loop import Loop
from cuprum._engine.shared import SharedRun
from cuprum._engine.system import Data

_LONGEST_QUERY = 24


class Terminal:
    """The pseudo-terminal of one run. For the supervisor."""

    def __init__(self, loop: Loop, shared: SharedRun) -> None:
        assert shared.plan.pty is not None
        self.size = shared.plan.pty.rows, shared.plan.pty.columns
        self.is_handed_over = False
        """Whether the user's own terminal sees the output, and so answers for itself."""
        self._system = loop.system
        self._shared = shared
        self._carries_data = shared.plan.pty.raw
        self._unfinished = b""
        self._printed_at: int | None = None
        """When output last came, if any has since the last input."""
        self._ends_a_line = False
        self._holding_since: int | None = None
        self._plain_replies = 0
        """How many outputs in a row have ended a line, with the program then found reading."""

    def on_output(self, screen: int, data: Data) -> None:
        self._printed_at, self._ends_a_line = self._system.now(), data[-1] == ord("\n")
        if self._carries_data or self.is_handed_over:
            return
        text, self._unfinished = self._unfinished + data, b""
        if b"\x1b" in text:
            answers = [prompts.answer_to(each, *self.size) for each in prompts.QUERY.finditer(text)]
            rest = prompts.UNFINISHED_QUERY.search(text[-_LONGEST_QUERY:])
            self._unfinished = rest[0] if rest else b""
            if answers:
                self._system.answer_queries(screen, b"".join(answers))

    def holds_keys(self, keyboard: int) -> bool:
        """Whether input has to wait a moment more. If not, it is taken to be typed now."""
        if not self._ends_a_line:
            self._plain_replies = 0
        elif self._plain_replies >= prompts.REPLIES_TO_TRUST:
            return False
        now = self._system.now()
        if self._holding_since is None:
            self._holding_since = now
        since = min(self._holding_since, now if self._printed_at is None else self._printed_at)
        if self._printed_at is not None and now < since + prompts.LONGEST_HOLD:
            state, tree = self._system.input_state(keyboard), self._shared.launch.tree
            if prompts.holds_keys(state, self._ends_a_line) and tree is not None:
                # It may still be waiting for input, in ``select`` or the like.
                look = self._system.activities(tree, keyboard)
                if not prompts.wants_input(look.processes, state):
                    return True
            self._plain_replies += self._ends_a_line and state.is_line_mode
        self._printed_at = self._holding_since = None
        return False
