"""Run commands on a Dask cluster. Commands, results and errors pickle, so that is all it takes.

Usage: python on_dask.py
"""

from collections.abc import Iterable
from functools import partial

from distributed import Client, Future, LocalCluster

from cuprum import Command, cmd, run_sync


def local_cluster() -> LocalCluster:
    return LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


def submit(client: Client, commands: Iterable[Command], timeout: float) -> list[Future]:
    # pure=False: running a command twice is not the same as running it once.
    return client.map(partial(run_sync, timeout=timeout), list(commands), pure=False)


if __name__ == "__main__":
    with local_cluster() as cluster, Client(cluster) as client:
        for result in client.gather(submit(client, [cmd("echo", n) for n in range(4)], 60)):
            print(result.stdout, end="")
