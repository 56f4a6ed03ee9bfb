"""Gets a signal while another thread waits between two attempts."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

from cuprum import Retry, handle_signals, run_sync
from cuprum.unittests.in_program import GENEROUS, prepare

prepare()
failed = threading.Event()
retry = Retry(2, backoff=30, when=lambda _: failed.set() or True)
with handle_signals(), ThreadPoolExecutor() as pool:
    job = pool.submit(run_sync, ["false"], retry=retry)
    try:
        failed.wait()
        signal.raise_signal(signal.SIGTERM)
    except SystemExit:
        print(type(job.exception(GENEROUS)).__name__)
