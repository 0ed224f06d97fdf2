"""hf:// through huggingface_hub's client.

The Hub's server is not published, so its API is a stand-in. As the real one does, it redirects the
request for a file to another server, which is nginx.
"""

import json
import os
import re
import shutil
from urllib.parse import unquote, urlsplit

import pytest

from bench.file_server import Handler, serving
from shmring import RingLoader, ShmringError
from shmring.data import TarShards, Tokens
from tests.data.formats.write_by_tools import FIRST, FOLDER
from tests.data.writers import write_shards, write_tar

pytestmark = pytest.mark.servers

REPOSITORY, TOKEN = "hf://datasets/me/set", "hf_dummy"


@pytest.fixture
def options(tmp_path, nginx, monkeypatch):
    """The storage options for a Hub whose private dataset me/set holds `tmp_path`."""
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)

    class Hub(Handler):
        def do_GET(self):
            path = urlsplit(self.path).path
            if (down := tmp_path / ".down").exists():
                down.unlink()
                self.reply(429, RateLimit='"api";r=0;t=40')
            elif self.headers["Authorization"] != f"Bearer {TOKEN}":
                self.reply(401, X_Error_Code="RepoNotFound")
            elif found := re.fullmatch("/datasets/me/set/resolve/[^/]+/(.+)", path):
                self.reply(302, Location=f"{nginx.url}/{found[1]}?Signature=a%2Fb")
            elif found := re.fullmatch("/api/datasets/me/set/tree/[^/]+/?(.*)", path):
                self.list(tmp_path / unquote(found[1]))
            else:
                self.reply(200, {"id": "me/set"})

        def list(self, folder):
            if not folder.is_dir():
                return self.reply(404, X_Error_Code="EntryNotFound")
            entries = [
                {
                    "type": "directory" if path.is_dir() else "file",
                    "path": str(path.relative_to(tmp_path)),
                    "size": path.stat().st_size,
                    "oid": "0" * 40,
                }
                for path in folder.iterdir()
            ]
            self.reply(200, entries)

        def reply(self, status, content=None, **headers):
            body = json.dumps({} if content is None else content).encode()
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(body)

    with serving(tmp_path, handler=Hub) as url:
        yield {"endpoint": url, "token": TOKEN}


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_read_a_private_dataset_and_its_token_goes_only_to_the_hub(
    tmp_path, nginx, options, start_method
):
    wanted = write_shards(tmp_path)
    shards = TarShards(REPOSITORY + "@v1/", storage_options=options)
    with RingLoader(shards, 4, num_workers=2, start_method=start_method) as loader:
        assert [image for batch in loader for image in batch["jpg"]] == [s["jpg"] for s in wanted]
    requests = nginx.take_requests()
    assert {(r["key"], r["uri"].partition("?")[2]) for r in requests} == {("", "Signature=a%2Fb")}


def test_the_token_may_come_from_the_environment(tmp_path, options, monkeypatch):
    wanted, endpoint = write_shards(tmp_path), {"endpoint": options["endpoint"]}
    with pytest.raises(FileNotFoundError, match="repository not found"):
        TarShards(REPOSITORY + "/train-000.tar", storage_options={**endpoint, "token": "hf_other"})
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert list(TarShards(REPOSITORY + "/*.tar", storage_options=endpoint)) == wanted


def test_one_sample_fetches_only_its_bytes(tmp_path, nginx, options):
    wanted = write_shards(tmp_path, 1, 300, 10_000)
    shards = TarShards(REPOSITORY + "/train-000.tar", storage_options=options)
    nginx.take_requests()
    assert shards[150] == wanted[150]
    assert sum(request["bytes"] for request in nginx.take_requests()) < 12_000


def test_a_new_commit_is_an_error_until_the_dataset_is_opened_anew(tmp_path, options):
    os.utime(write_tar(tmp_path / "a.tar", [("a.txt", b"old")]), (1, 1))
    shards = TarShards(REPOSITORY + "/*.tar", storage_options=options)
    for name in ("a.tar", "b.tar"):
        write_tar(tmp_path / name, [("a.txt", b"new")])
    with pytest.raises(ShmringError, match="has changed on the server"):
        shards[0]
    shards = TarShards(REPOSITORY + "/*.tar", storage_options=options)
    assert [sample["txt"] for sample in shards] == [b"new", b"new"]


def test_a_companion_states_the_dtype(tmp_path, options):
    shutil.copytree(FOLDER / "datatrove" / "wide", tmp_path / "a b")
    assert Tokens(REPOSITORY + "/*/*", 10, storage_options=options)[0][0] == FIRST["wide"]


def test_a_missing_file_is_told_from_a_limit_which_is_waited_out(tmp_path, options, pauses):
    wanted = write_shards(tmp_path, 1)
    for name in ("absent.tar", "absent/a.tar", "absent/"):
        with pytest.raises(FileNotFoundError):
            TarShards(f"{REPOSITORY}/{name}", storage_options=options)
    (tmp_path / ".down").touch()
    shards = TarShards(REPOSITORY + "/", storage_options=options)
    (tmp_path / ".down").touch()
    assert list(shards) == wanted and pauses == [40, 40]
