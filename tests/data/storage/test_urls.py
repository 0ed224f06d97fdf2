"""URLs from a server that fails as we tell it to. tests/data/servers has the real ones."""

import email.utils
import itertools
import logging
import os
import pickle
import sys
import threading
import traceback

import numpy as np
import pytest
import torch

from bench.file_server import Handler, serving
from shmring import RingLoader, ShmringError
from shmring._cli.main import main
from shmring.data import Mix, TarShards, TFRecords, Tokens
from shmring.data._storage import servers
from tests.data.storage.faulty_server import PAGE, Scripted, next_answers, requests_to
from tests.data.writers import write_shards, write_tar, write_tfrecord

fsspec = pytest.importorskip("fsspec")
pytestmark = [pytest.mark.rest, pytest.mark.timeout(60), pytest.mark.usefixtures("short_pauses")]
PATTERN = "/train-{000..002}.tar"
TOKENS = np.arange(20_000, dtype="<u2")


@pytest.fixture
def url(tmp_path):
    """Of a folder with `a.bin`, which holds `TOKENS`."""
    TOKENS.tofile(tmp_path / "a.bin")
    with serving(tmp_path, handler=Scripted) as url:
        yield url


def images(loader):
    return [image for batch in loader for image in batch["jpg"]]


class Unreliable(Handler):
    """The first answer for each range is an error, a dropped connection or a short read."""

    faults, seen = itertools.cycle(["error", "dropped", "short"]), set()

    def answer(self, path, start, end, partial):
        request = self.command, path, end
        fault = None if request in self.seen else next(self.faults)
        self.seen.add(request)
        if fault == "error":
            self.send_error(503)
        elif fault == "short" and partial:
            super().answer(path, start, (start + end + 1) // 2, partial)
        else:
            super().answer(path, start, end, partial, (end - start) // 2 if fault else None)


@pytest.mark.parametrize("handler", [Handler, Unreliable])
def test_shards_come_whole_through_both_loaders(tmp_path, handler):
    wanted = write_shards(tmp_path, size=30_000)
    with serving(tmp_path, handler=handler) as url:
        shards = TarShards(url + PATTERN)
        assert list(shards) == wanted
        with RingLoader(shards, 4, shuffle=True, num_workers=2) as loader:
            assert sorted(images(loader)) == sorted(entry["jpg"] for entry in wanted)
        loader = torch.utils.data.DataLoader(Mix([shards], [1]), 4, num_workers=1)
        assert images(loader) == [entry["jpg"] for entry in wanted]


def test_tfrecords_and_tokens_are_read_by_range_too(tmp_path):
    write_tfrecord(tmp_path / "a.tfrecord", range(4))
    np.save(tmp_path / "tokens.npy", np.arange(10, dtype=np.uint16))
    with serving(tmp_path) as url:
        records = TFRecords(f"{url}/a.tfrecord").__getitems__([3, 0, 3])
        assert [features["label"][0] for features in records] == [3, 0, 3]
        assert Tokens(f"{url}/tokens.npy", 4)[1].tolist() == [4, 5, 6, 7]


def test_an_index_beside_the_shards_is_used_and_a_changed_shard_noticed(tmp_path, cache):
    wanted = write_shards(tmp_path)
    assert main(["index", str(tmp_path)]) == 0
    with serving(tmp_path) as url:
        assert list(TarShards(url + PATTERN)) == wanted and not cache.exists()
        for content in (b"old", b"new"):
            write_tar(tmp_path / "train-000.tar", [(f"{content.decode()}.txt", content)])
            assert TarShards(url + PATTERN)[0]["txt"] == content


def test_tries_are_bounded(tmp_path):
    class Failing(Handler):
        def answer(self, path, start, end, partial):
            if not (tmp_path / "down").exists():
                return super().answer(path, start, end, partial)
            with (tmp_path / "down").open("a") as log:
                log.write("x")
            super().answer(path, start, end, partial, sent=1)

    write_shards(tmp_path)
    with serving(tmp_path, handler=Failing) as url:
        shards = TarShards(url + PATTERN)
        (tmp_path / "down").touch()
        with pytest.raises(ShmringError, match=r"001\.tar, offset 0, could not be read in 7 tries"):
            shards[5]
        assert (tmp_path / "down").read_text() == "x" * 7


def test_a_silent_server_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "_SILENT_SECONDS", 0.05)
    with serving(tmp_path, latency=60) as url, pytest.raises(ShmringError, match="7 tries"):
        TarShards(url + "/a.tar")


def test_a_server_that_ignores_ranges_is_refused(tmp_path):
    class Whole(Handler):
        def answer(self, path, start, end, partial):
            super().answer(path, 0, path.stat().st_size, False)

    write_shards(tmp_path, size=30_000)
    with serving(tmp_path, handler=Whole) as url, pytest.raises(ShmringError, match="ignores"):
        list(TarShards(url + PATTERN))


def test_other_file_systems_take_globs_and_folders(tmp_path):
    wanted = write_shards(tmp_path)
    for source in (f"file://{tmp_path}/train-*.tar", f"file://{tmp_path}/"):
        assert list(TarShards(source)) == wanted


def part(first, last, size=TOKENS.nbytes, body=None, **headers):
    body = "x" * (last + 1 - first) if body is None else body
    return 206, {"Content-Range": f"bytes {first}-{last}/{size}", **headers}, body


@pytest.mark.parametrize(
    "answer",
    [
        PAGE,
        (200, {}, "x" * 20),
        (200, {"ETag": "1"}, "x" * 20),
        (204, {}, ""),
        (304, {}, ""),
        (206, {}, "x" * 20),
        part(0, 19),
        part(20, 49),
        part(20, 39, "*"),
        part(20, 39, body="x" * 10),
        part(20, 39, body="x" * 30),
        part(20, 39, **{"Content-Encoding": "gzip"}),
    ],
)
def test_an_answer_that_is_not_the_range_is_never_data(tmp_path, url, answer):
    tokens = Tokens(url + "/a.bin", 10, "uint16")
    next_answers(tmp_path, answer)
    assert tokens[1].tolist() == list(range(10, 20))
    next_answers(tmp_path, *[answer] * 7)
    with pytest.raises(ShmringError, match=r"a\.bin, offset 20"):
        tokens[1]


@pytest.mark.parametrize("answer", [PAGE, (200, {}, ""), (200, {}, "x")])
def test_a_page_at_the_opening_is_not_taken_for_the_file(tmp_path, url, answer):
    next_answers(tmp_path, answer)
    assert len(Tokens(url + "/a.bin", 10, "uint16")) == 2000


@pytest.mark.parametrize("start", ["{url}", "file://{folder}"])
@pytest.mark.parametrize("new", [TOKENS + 1, TOKENS[:5], np.tile(TOKENS, 2)])
def test_a_file_that_is_replaced_after_opening_is_an_error(tmp_path, url, start, new):
    tokens = Tokens(start.format(url=url, folder=tmp_path) + "/a.bin", 10, "uint16")
    new.tofile(tmp_path / "a.bin")
    os.utime(tmp_path / "a.bin", (1, 1))
    with pytest.raises(ShmringError, match="has changed on the server"):
        tokens[0]


def test_a_server_that_tells_no_version_warns(tmp_path, url):
    next_answers(tmp_path, part(0, 0, 4), part(0, 3, 4))
    (tmp_path / "a.bin").rename(tmp_path / "a")
    with pytest.warns(UserWarning, match="neither its ETag nor its time") as caught:
        Tokens(url + "/a", 2, "uint16")
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("status", "kind", "tries"),
    [
        (404, FileNotFoundError, 1),
        (410, FileNotFoundError, 1),
        (401, PermissionError, 1),
        (403, PermissionError, 1),
        (429, OSError, 7),
        (500, OSError, 7),
        (503, OSError, 7),
    ],
)
def test_missing_refused_and_failing_are_told_apart(tmp_path, url, status, kind, tries):
    next_answers(tmp_path, *[(status, {}, "")] * 7)
    with pytest.raises(kind, match=f"status {status}") as caught:
        TarShards(url + "/a.tar")
    assert isinstance(caught.value, FileNotFoundError) == (kind is FileNotFoundError)
    assert len(requests_to(tmp_path)) == tries


def test_a_refusal_in_a_worker_keeps_its_kind(tmp_path, url):
    tokens = Tokens(url + "/a.bin", 10_000, "uint16")
    next_answers(tmp_path, (403, {}, ""))
    with RingLoader(tokens, 2, num_workers=1) as loader, pytest.raises(PermissionError):
        list(loader)


def test_a_server_that_sends_a_page_for_each_missing_file_is_read_with_a_warning(tmp_path, url):
    next_answers(tmp_path, None, None, *[PAGE] * 3)
    with pytest.warns(UserWarning, match="dtype is not checked"):
        assert Tokens(url + "/a.bin", 10, "uint16")[1][0] == 10


def test_a_folder_that_fails_to_be_listed_is_not_taken_for_an_empty_one(tmp_path, url):
    listing = (200, {}, '<a href="a/">a</a>')
    next_answers(tmp_path, listing, *[(503, {}, "")] * 7)
    with pytest.raises(ShmringError, match=r"/a/ could not be read in 7 tries"):
        TarShards(url + "/*/*.tar")


def test_a_companion_that_fails_to_come_is_not_taken_for_a_missing_one(tmp_path, url):
    next_answers(tmp_path, None, None, *[(503, {}, "")] * 7)
    with pytest.raises(ShmringError, match=r"a\.idx could not be read"):
        Tokens(url + "/a.bin", 10, "uint16")
    next_answers(tmp_path, None, None, (403, {}, ""))
    with pytest.warns(UserWarning, match=r"whether a\.idx lies beside it"):
        Tokens(url + "/a.bin", 10, "uint16")


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (429, {"Retry-After": "40"}),
        (403, {"Retry-After": "40"}),
        (503, {"Retry-After": email.utils.formatdate(40), "Date": email.utils.formatdate(0)}),
        (429, {"RateLimit": '"resolvers";r=0;t=40'}),
    ],
)
def test_the_next_try_waits_as_long_as_the_server_asks(tmp_path, url, pauses, status, headers):
    tokens = Tokens(url + "/a.bin", 10, "uint16")
    next_answers(tmp_path, (status, headers, ""))
    assert tokens[0][9] == 9 and pauses == [40]


def test_a_wait_of_hours_is_an_error_at_once(tmp_path, url):
    next_answers(tmp_path, (429, {"Retry-After": "7200"}, ""))
    with pytest.raises(ShmringError, match="asks for a wait of 7,200 s"):
        TarShards(url + "/a.tar")


def test_an_error_ends_the_waits_of_the_other_requests(tmp_path):
    class Limiting(Handler):
        asked_to_wait = threading.Event()

        def do_GET(self):
            is_absent = "absent" in self.path
            self.asked_to_wait.wait(30) if is_absent else self.asked_to_wait.set()
            self.send_response(404 if is_absent else 429)
            self.send_header("Retry-After", "200")  # Far past the test's timeout.
            self.send_header("Content-Length", "0")
            self.end_headers()

    with serving(tmp_path, handler=Limiting) as url, pytest.raises(FileNotFoundError):
        TarShards(url + "/{absent,limited}.tar")


def test_samples_far_apart_fetch_little_and_neighbours_come_together(tmp_path, url):
    write_shards(tmp_path, 1, 200)
    shards = TarShards(url + "/train-000.tar")
    for numbers, requests in [(range(0, 200, 20), 10), (range(10), 1)]:
        next_answers(tmp_path)
        shards.__getitems__(numbers)
        sizes = [size for _, size in requests_to(tmp_path)]
        assert len(sizes) == requests and sum(sizes) <= 10 * 2560


def test_files_that_only_their_query_tells_apart_have_an_index_each(tmp_path, cache):
    class ByQuery(Handler):
        def do_GET(self):
            self.path = self.path.replace("/get?file=", "/")
            super().do_GET()

    for name in "ab":
        os.utime(write_tar(tmp_path / name, [(f"{name}.txt", b"")]), (1, 1))  # So one ETag.
    with serving(tmp_path, handler=ByQuery) as url:
        for _ in range(2):
            assert [sample["__key__"] for sample in TarShards(url + "/get?file={a,b}")] == [*"ab"]
    assert len(list(cache.iterdir())) == 2


SECRET = "hunter2"


@pytest.mark.parametrize(
    ("user", "query"),
    [
        (f"me:{SECRET}@", ""),
        (f"{SECRET}@", ""),
        ("", f"?Signature={SECRET}&next=http://a:b@127.0.0.1/*"),
    ],
)
def test_no_secret_is_in_an_error_a_warning_a_log_or_an_index(
    tmp_path, url, cache, caplog, capsys, recwarn, pauses, user, query
):
    caplog.set_level(logging.DEBUG)
    start, texts = url.replace("//", f"//{user}"), []

    def fails(read, *answers):
        next_answers(tmp_path, *answers)
        with pytest.raises((OSError, ValueError, TypeError)) as caught:
            read()
        error = caught.value
        texts.extend([*traceback.format_exception(error), repr(error), str(error.__context__)])

    write_tar(tmp_path / "a.tar", [("a.jpg", b""), ("b.jpg", b""), ("a.cls", b"")])
    (tmp_path / ".a.tar.shmring-index").write_text("damaged")
    next_answers(tmp_path, (429, {"Retry-After": "1"}, ""))
    shards = TarShards(f"{start}/a.tar{query}")
    fails(lambda: shards[0], (403, {}, ""))
    fails(lambda: shards[0], *[(500, {}, "")] * 7)
    fails(lambda: shards[0], *[(302, {"Location": f"/a.tar?sig={SECRET}"}, "")] * 100)
    fails(lambda: shards[0], part(0, 9))
    for name in ("absent.tar", "a.bin", "*.tar", ""):
        fails(lambda name=name: TarShards(f"{start}/{name}{query}"))
    fails(lambda: Tokens(f"{start}/a.bin{query}", 10))
    fails(lambda: TarShards({f"{start}/a.tar{query}"}))
    assert main(["index", f"{start}/a.tar{query}"]) == 2
    assert len(recwarn) and "is damaged" in caplog.text and "is tried again" in caplog.text
    texts += [caplog.text, *capsys.readouterr(), repr(shards), repr(vars(shards))]
    texts += [str(warning.message) for warning in recwarn]
    texts += [f"{path} {path.read_bytes()}" for path in cache.iterdir()]
    assert [text for text in texts if SECRET in text] == []


def test_a_secret_is_hidden_even_where_the_url_is_wrong_or_comes_from_the_server(tmp_path, url):
    next_answers(
        tmp_path, *[(302, {"Location": f"ftp://me:{SECRET}@127.0.0.1/?sig={SECRET}"}, "")] * 7
    )
    for start in (url, url.replace("//", f"//127.0.0.1:x/{SECRET}@")):
        with pytest.raises(ShmringError, match=r"http://127.*/a\.tar could not") as caught:
            TarShards(start + "/a.tar")
        assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_file_pickled_by_an_earlier_release_is_read(url):
    tokens = Tokens(url + "/a.bin", 10, "uint16")
    file = tokens._files[0].file
    file.__dict__ = {"name": url + "/a.bin", "_storage": file._storage, "stamp": file.stamp}
    assert pickle.loads(pickle.dumps(tokens))[1][0] == 10


@pytest.mark.parametrize(
    ("scheme", "missing", "cure"),
    [
        ("http", "aiohttp", r"pip install 'fsspec\[http]'"),
        ("s3", "fsspec", "pip install s3fs"),
        ("hf", "fsspec", "pip install huggingface_hub"),
        ("file", "fsspec", "pip install fsspec"),
    ],
)
def test_a_missing_package_is_named(monkeypatch, scheme, missing, cure):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ImportError, match=cure):
        TarShards(f"{scheme}://127.0.0.1/a.tar")
