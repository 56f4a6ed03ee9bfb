"""Uploads by boto3 to an S3 server of our own, on loopback. Run by ``tox -e s3``."""

import hashlib
import os

import boto3
import pytest
from botocore.config import Config

from cuprum import PIPE, CommandFailed, TimeoutExpired, cmd, run_sync, shell, start
from cuprum.unittests.live.ways import free_port

# The first goes up in one request, and the second in several parts.
SIZES = pytest.mark.parametrize("size", [100_000, 20_000_000])


@pytest.fixture
def bucket(monkeypatch):
    """The client gets its endpoint and keys from us, and so looks for none elsewhere."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    port = free_port()
    with start(["moto_server", "-H", "127.0.0.1", "-p", port], timeout=60) as server:
        server.ready_sync(port=port, own=True, timeout=50)
        s3 = boto3.Session("test", "test", region_name="us-east-1").resource(
            "s3", endpoint_url=f"http://127.0.0.1:{port}", config=Config(proxies={})
        )
        yield s3.create_bucket(Bucket="backups")
        s3.meta.client.close()


def dump(size, then):
    return shell(f"seq 9999999 | head -c {size}; {then}") | cmd("cat")


@SIZES
def test_a_whole_dump_goes_up_and_comes_back(bucket, size):
    with start(dump(size, "exit 0")) as process:
        bucket.upload_fileobj(process.reader(), "dump")
    with start(["md5sum"], stdin=PIPE) as process:
        with process.writer() as file:
            bucket.download_fileobj("dump", file)
        digest = process.wait_sync().stdout.split()[0]
    assert digest == hashlib.md5(run_sync(dump(size, "exit 0")).stdout_bytes).hexdigest()


@SIZES
@pytest.mark.parametrize(
    ("then", "error"), [("exit 1", CommandFailed), ("sleep 30", TimeoutExpired)]
)
def test_half_a_dump_publishes_nothing(bucket, size, then, error):
    with pytest.raises(error), start(dump(size, then), timeout=5) as process:
        bucket.upload_fileobj(process.reader(), "dump")
    assert not list(bucket.objects.all()) and not list(bucket.multipart_uploads.all())
