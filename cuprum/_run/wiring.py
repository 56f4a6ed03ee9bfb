"""Works out each stage's table of descriptors, and with them the files and pipes of the run."""

from cuprum._command.composition import Node, Transform
from cuprum._engine.plan import Connection, FilePlan, OutputPlan, Route
from cuprum._options.routing import OutputRoute, Routes, output_route
from cuprum._options.settings import Settings

_NOWHERE = Connection(Route.DEVNULL)


class Wiring:
    """That of one run, while its caller prepares it. The main pipeline ends at stage ``last``."""

    def __init__(self, nodes: list[Node], last: int, settings: Settings, routes: Routes) -> None:
        self.files: list[FilePlan] = []
        self.umasks: list[int | None] = []
        """For each file, that of the first stage to write it."""
        self.outputs: list[OutputPlan] = []
        self._settings = settings
        self._routes = routes
        fed = Connection(Route.PTY if settings.pty else Route.FROM_PIPE)
        self._umasks = [node.command._umask for node in nodes]
        stdin = self._direct(routes.stdin or fed, 0)
        self._stdout = self._output("stdout", last, routes.stdout)
        self.tables: list[dict[int, Connection]] = []
        for stage, node in enumerate(nodes):
            reads = Connection(Route.FROM_PIPE, stage) if node.follows else _NOWHERE
            writes = self._stdout if stage == last else Connection(Route.TO_PIPE, stage + 1)
            errors = self._stderr(stage, node, writes)
            self.tables.append({0: reads if stage else stdin, 1: writes, 2: errors})

    def _stderr(self, stage: int, node: Node, own_stdout: Connection) -> Connection:
        if node.command._stderr is not None:
            own = output_route("stderr", node.command._stderr, self._settings)
            return own_stdout if own is None else self._output("stderr", stage, own)
        if self._routes.stderr is None:
            return self._stdout
        if isinstance(node.command, Transform) and self._routes.stderr.direct is None:
            return _NOWHERE  # A function has no stderr to read.
        return self._output("stderr", stage, self._routes.stderr)

    def _output(self, stream: str, stage: int, route: OutputRoute) -> Connection:
        if route.direct is not None:
            return self._direct(route.direct, stage)
        for writer in route.writers:
            if isinstance(writer, FilePlan):
                self._direct(writer, stage)
        self.outputs.append(OutputPlan(stream, stage, route.captured, route.writers))
        if self._settings.pty and stream == "stdout":
            return Connection(Route.PTY)
        return Connection(Route.OUTPUT, len(self.outputs) - 1)

    def _direct(self, place: Connection | FilePlan, stage: int) -> Connection:
        if not isinstance(place, FilePlan):
            return place
        if place not in self.files:
            self.files.append(place)
            own = self._umasks[stage]
            self.umasks.append(self._settings.umask if own is None else own)
        return Connection(Route.FILE, self.files.index(place))
