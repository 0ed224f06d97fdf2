"""Real servers on the loopback address, and clients that know no other server and no real key."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.data.servers.nginx import Nginx

_MOTO = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="package", autouse=True)
def isolated(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    settings = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": home / "none",
        "AWS_SHARED_CREDENTIALS_FILE": home / "none",
        "HF_HOME": home,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "*",
    }
    look_up = socket.getaddrinfo

    def look_up_only_loopback(host, *arguments, **options):
        assert host in ("127.0.0.1", b"127.0.0.1"), f"a client tried to reach {host}"
        return look_up(host, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", look_up_only_loopback)
        for name in [name for name in os.environ if name.startswith(("AWS_", "HF_"))]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, str(value))
        yield


@pytest.fixture(scope="package")
def moto():
    """The storage options for an S3 server."""
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _MOTO], **pipes) as process:
        try:
            yield {"endpoint_url": f"http://127.0.0.1:{int(process.stdout.readline())}"}
        finally:
            process.kill()


@pytest.fixture
def bucket(moto):
    """A new one. Its client is boto3, which shares no cache with the reader."""
    client, name = pytest.importorskip("boto3").client("s3", **moto), secrets.token_hex(8)
    client.create_bucket(Bucket=name)

    def upload(folder, prefix=""):
        for path in Path(folder).iterdir():
            client.put_object(Bucket=name, Key=prefix + path.name, Body=path.read_bytes())

    return SimpleNamespace(url=f"s3://{name}", name=name, client=client, upload=upload)


@pytest.fixture
def nginx(tmp_path, tmp_path_factory):
    """It serves `tmp_path`."""
    program = shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin")
    if program is None:
        pytest.skip("nginx is not installed")
    server = Nginx(program, tmp_path, tmp_path_factory.mktemp("nginx"))
    yield server
    server.close()
