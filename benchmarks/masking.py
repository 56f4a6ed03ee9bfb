"""How fast output gets through masking and into an excerpt, and what hostile output costs."""

import base64
import random
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import cuprum
from benchmarks.rounds import expect
from cuprum._command.secrets import StreamMasker, mask, spans_in_bytes
from cuprum._results.excerpt import readable

READ_SIZE = 65536


def seconds(function, *args, **options):
    start = time.perf_counter()
    function(*args, **options)
    return time.perf_counter() - start


def megabytes_a_second(data, secrets):
    """It includes building the matcher."""
    masker = StreamMasker(secrets)
    reads = (data[start : start + READ_SIZE] for start in range(0, len(data), READ_SIZE))
    return round(len(data) / 1e6 / seconds(list, map(masker.feed, reads)), 3)


def quote(data, secrets):
    codec, cuts = ("utf-8", "replace"), (True, True)
    found = spans_in_bytes(data, secrets, codec, cuts)
    return readable(data.decode(*codec), secrets, codec, cuts, found)


def log(level="INFO", lines=200_000):
    return "".join(
        f"2030-01-01 12:{n % 60:02}:00 {level} copied build/output-{n}.tar to the mirror\n"
        for n in range(lines)
    ).encode()


def excerpt_milliseconds(*secrets):
    result = cuprum.run_sync(cuprum.shell("seq 5000000", *map(cuprum.Secret, secrets)))
    expect(result.excerpt(100).split("\n")[-2], "5000000")
    return round(1e3 * median(seconds(result.excerpt) for _ in range(9)), 2)


def new_secrets(count, rng):
    return {base64.b64encode(rng.randbytes(30)).decode() for _ in range(count)}


def over_many_secrets(count, rng):
    """The speed depends on how common a secret's first letters are in the text, so we try nine."""
    data = log()
    speeds = [megabytes_a_second(data, new_secrets(count, rng)) for _ in range(9)]
    return {"median": median(speeds), "slowest": min(speeds), "fastest": max(speeds)}


def with_secrets(count, rng):
    secrets = new_secrets(count, rng)
    source = b"".join(
        path.read_bytes() for path in sorted(Path(random.__file__).parent.glob("*.py"))
    )
    line = "2030-01-01 12:00:00 INFO copied build/output.tar to the mirror"
    first = seconds(mask, line, secrets)
    expect(mask(f"{line} {min(secrets)}", secrets), f"{line} ***")
    return {
        "first call, ms": round(first * 1e3, 1),
        "a line, us": round(min(seconds(mask, line, secrets) for _ in range(1000)) * 1e6, 1),
        "a message's quote, ms": round(1e3 * seconds(quote, source[-8000:], secrets)),
        "a log in colour, MB/s": megabytes_a_second(log("\x1b[32mINFO\x1b[0m"), secrets),
        "source code, MB/s": megabytes_a_second(source, secrets),
        "random Base64, MB/s": megabytes_a_second(
            base64.encodebytes(rng.randbytes(3 << 20)), secrets
        ),
        "random bytes, MB/s": megabytes_a_second(rng.randbytes(2 << 20), secrets),
    }


def cpu_seconds_of_a_timeout(script, data):
    secret = cuprum.Secret(data)
    start = time.process_time()
    with suppress(cuprum.TimeoutExpired):
        cuprum.run_sync(cuprum.shell(f"{script}; sleep 9"), input=secret, timeout=0.5)
    return round(time.process_time() - start, 2)


def measure():
    rng = random.Random(0)
    mixed = b"".join(rng.choices([b"a", b"%61", b"\\x61"], k=5000))
    texts = [base64.encodebytes(rng.randbytes(400_000)) for _ in range(2)]
    return {
        "a log with 1 secret to look for, MB/s": over_many_secrets(1, rng),
        "a log with 10 secrets to look for, MB/s": over_many_secrets(10, rng),
        "1 secret": with_secrets(1, rng),
        "10 secrets": with_secrets(10, rng),
        "1,000 secrets": with_secrets(1000, rng),
        "a timeout with a secret of 540 kB, s of CPU": {
            "as input": cpu_seconds_of_a_timeout("cat >/dev/null; echo waiting >&2", texts[0]),
            "copied to stderr": cpu_seconds_of_a_timeout("cat >&2", texts[1]),
            "binary, copied to stderr": cpu_seconds_of_a_timeout("cat >&2", rng.randbytes(540_000)),
        },
        "an excerpt of 39 MB, ms": {
            "no secret": excerpt_milliseconds(),
            "1 secret": excerpt_milliseconds("hunter2"),
        },
        "hostile, MB/s": {
            "a run of a": megabytes_a_second(b"a" * 4_000_000, {"a" * 8000 + "b"}),
            "a run of backslashes": megabytes_a_second(b"\\" * 4_000_000, {"\\" * 8000 + "b"}),
            "a in random escapes": megabytes_a_second(mixed, {"a" * 8000}),
        },
    }
