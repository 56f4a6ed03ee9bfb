"""Looks at the processes of a live run, on the caller's own thread."""

from cuprum._core.state import Reach
from cuprum._engine.meter import new_snapshot
from cuprum._engine.system import Query
from cuprum._host.wakeup import LockWakeup
from cuprum._live.live_run import LiveRun
from cuprum._results.usage import ProcessInfo, described


def tree(run: LiveRun) -> tuple[ProcessInfo, ...]:
    shared, engine, handover = run.shared, run.handle.engine, run.handle.handover
    if handover.is_inherited:
        raise RuntimeError("this run belongs to the process that we were forked from")
    if not engine.threaded:  # Simulated processes act only while somebody waits.
        engine.wait(LockWakeup(), engine.now())
    if shared.done or shared.launch.tree is None or handover.executor is None:
        return ()
    snapshot = new_snapshot(shared)
    query = Query(shared.launch.tree, Reach.EVERYTHING, look=snapshot)
    handover.executor.loop.system.search([query])
    return described(snapshot.found, shared.plan.secrets)
