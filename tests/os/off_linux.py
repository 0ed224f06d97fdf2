"""Tests that test_other_systems.py runs on the other system."""

import concurrent.futures
import http.server
import importlib
import json
import os
import pkgutil
import random
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import torch

import shmring
import shmring.torch
from shmring import Field, RingLoader, data, vision
from shmring._cli.main import main
from shmring._os import system
from tests.data.writers import write_shards
from tests.os.scenarios import Sharded, WithState, plain, stateful, take_shard
from tests.vision.pictures import photograph, save

pytestmark = pytest.mark.filterwarnings("ignore:shmring has no workers")


class Pids:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index, os.getpid()


@pytest.fixture
def pictures(tmp_path):
    for number in range(6):
        save(tmp_path / f"pictures/{number % 2}/{number}.jpg", photograph(40, 60, number))
    return tmp_path / "pictures"


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, input="", capture_output=True, text=True, timeout=100)


def test_this_is_not_linux():
    assert system.NAME in ("macOS", "Windows")


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(shmring.__path__, "shmring.")]
    names = [name for name in names if not name.endswith(("__main__", "_native"))]
    assert "shmring._os.locks" in names
    for name in names:
        # These are for one system, or import a library that is not installed there.
        if not any(word in name for word in ("windows", "jax", "cupy", "libjpeg")):
            importlib.import_module(name)


def test_one_warning_says_that_there_are_no_workers():
    code = """if True:
        import shmring, sys
        list(shmring.RingLoader(range(4), num_workers=0))
        print("asked for none", file=sys.stderr)
        list(shmring.RingLoader(range(4)))
        list(shmring.RingLoader(range(4), num_workers=2, timeout=5, start_method="fork"))
        shmring.Pipeline(print, print, spec=(shmring.Field((), "int64"),), timeout=5).close()
    """
    done = python("-W", "always", "-c", code)
    assert done.returncode == 0 and done.stderr.startswith("asked for none"), done.stderr
    assert done.stderr.count("Warning:") == 1
    assert f"no workers on {system.NAME}" in done.stderr


def test_ring_loader_loads_in_its_own_process():
    with RingLoader(Pids(), 4, num_workers=2) as loader:
        assert {pid for _, pids in loader for pid in pids.tolist()} == {os.getpid()}
        assert loader.stats().workers == 0


def test_held_batches_stay_whole_as_slots_grow():
    sizes = [1 << power for power in range(8, 22)]
    rows = [np.full(size, number, np.uint8) for number, size in enumerate(sizes)]
    with RingLoader(rows, None) as loader:
        held = list(loader)
    assert plain(held) == plain(rows)


@pytest.mark.parametrize("make", [lambda d: RingLoader(d, 2, num_workers=2), stateful])
def test_imitated_workers_leave_no_trace_in_the_consumer(make):
    loader = make(Sharded())
    before = plain([random.getstate(), np.random.get_state(), torch.get_rng_state()])
    for _ in loader:
        assert shmring.get_worker_info() is torch.utils.data.get_worker_info() is None
    assert plain([random.getstate(), np.random.get_state(), torch.get_rng_state()]) == before
    assert torch.utils.data.default_collate([torch.ones(2, requires_grad=True)]).requires_grad


def test_a_stateful_loader_keeps_its_position_when_it_is_closed():
    loader = stateful(range(10))
    next(iter(loader))
    loader.close()
    assert loader.state_dict()["_snapshot"]["_snapshot_step"] == 1


def test_loaders_on_two_threads_keep_their_shards_apart():
    class Slow:
        def __iter__(self):
            for step in range(20):
                time.sleep(0.001)  # The other thread runs meanwhile.
                worker = shmring.get_worker_info()
                yield step * worker.num_workers + worker.id

    def epoch(workers):
        return [int(item) for item in RingLoader(Slow(), None, num_workers=workers)]

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        assert list(threads.map(epoch, (2, 3))) == [list(range(40)), list(range(60))]


def test_ctrl_c_in_a_sample_is_raised_and_loses_nothing():
    class Interrupted(Pids):
        has_raised = False

        def __getitem__(self, index):
            if index == 3 and not self.has_raised:
                self.has_raised = True
                raise KeyboardInterrupt
            return index

    batches = iter(RingLoader(Interrupted(), 2, num_workers=2, on_error="skip"))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert [batch.tolist() for batch in batches] == [[2, 3], [4, 5], [6, 7]]


def test_a_stream_that_cannot_be_copied_is_refused_with_the_cure():
    dataset = WithState()
    dataset.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot be copied .*lock.* num_workers=0"):
        iter(RingLoader(dataset, num_workers=2))
    assert len(list(RingLoader(dataset, worker_init_fn=take_shard))) == 25


def test_pipeline_runs_in_its_own_process():
    def preprocess(item, out):
        out[0] = item.sum()
        return os.getpid()

    items = [np.full(size * 50_000, 1, np.uint8) for size in range(1, 12)]
    stages = preprocess, lambda batch: batch[0] * 2, lambda row, pid: (int(row), pid)
    spec = (Field((), "int64"),)
    with shmring.Pipeline(*stages, spec=spec, batch_size=4, num_workers=2) as pipe:
        expected = [(2 * len(item), os.getpid()) for item in items]
        assert list(pipe.map(items)) == pipe.submit(items).result(30) == expected


def test_what_needs_linux_says_so():
    for call in (shmring.Ring, lambda: shmring.Ring.attach("name"), lambda: shmring.tune([1], 1)):
        with pytest.raises(shmring.ShmringError, match=f"needs Linux, and this is {system.NAME}"):
            call()


def test_the_drop_in_uses_torchs_workers_and_honours_device():
    def shift(batch):
        return batch[0] + 10, batch[1]

    options = {"num_workers": 1, "device": "cpu", "device_transform": shift}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        batches = list(shmring.torch.DataLoader(Pids(), 4, **options))
    assert [numbers.tolist() for numbers, _ in batches] == [[10, 11, 12, 13], [14, 15, 16, 17]]
    assert os.getpid() not in batches[0][1].tolist()


def test_the_patch_and_adopt_leave_the_iterator_to_torch():
    stock = torch.utils.data.DataLoader(range(4))
    before = vars(type(stock)).copy()
    with shmring.torch.patch():
        assert vars(type(stock)) == before
    assert type(iter(shmring.torch.adopt(stock))) is type(iter(stock))


def test_torchs_workers_share_an_epoch_and_a_cache(pictures):
    images = vision.ImageFolder(pictures, [vision.Resize((8, 8))], cache=True)
    mix = data.Mix([range(100), range(100, 110)], [0.5, 0.5], length=6)
    dataset = torch.utils.data.StackDataset(mix, images)
    loader = shmring.torch.DataLoader(dataset, 6, num_workers=1, persistent_workers=True)
    epochs = []
    for epoch in range(2):
        mix.set_epoch(epoch)
        epochs += [numbers.tolist() for numbers, _ in loader]
        assert epochs[-1] == [mix[index] for index in range(6)]
    loader.close()
    assert epochs[0] != epochs[1] and images.cached == 6


def test_a_cache_in_a_folder_serves_the_next_run(pictures, tmp_path):
    def epoch(**options):
        dataset = vision.ImageFolder(pictures, [vision.CenterCrop(32)], **options)
        return dataset.cached, plain(list(RingLoader(dataset, 2, threads_per_worker=2)))

    _, expected = epoch()
    assert [epoch(cache=tmp_path / "cache") for _ in range(2)] == [(0, expected), (6, expected)]


def test_threads_read_one_shard_at_once_and_it_can_still_be_deleted(tmp_path):
    samples = write_shards(tmp_path, shards=1, each=200)
    shards = data.TarShards(tmp_path)
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(shards.__getitem__, range(200))) == samples
    (tmp_path / "train-000.tar").unlink()


def test_shards_come_from_a_url(tmp_path):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not (file := tmp_path / self.path[1:]).is_file():
                return self.send_error(404)
            content = file.read_bytes()
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            part = content[first : last + 1]
            self.send_response(206)
            last = first + len(part) - 1
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(content)}")
            self.send_header("Content-Length", str(len(part)))
            self.send_header("ETag", '"1"')
            self.end_headers()
            self.wfile.write(part)

    samples = write_shards(tmp_path, shards=2)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            shards = data.TarShards(f"http://127.0.0.1:{server.server_port}/train-{{000..001}}.tar")
            assert [shards[index] for index in range(len(shards))] == samples
        finally:
            server.shutdown()


def test_each_command_works_or_says_why_not(pictures, tmp_path, capsys):
    def run(*words):
        code = main([*map(str, words), "--json"])
        return code, json.loads(capsys.readouterr().out)

    code, record = run("doctor")
    assert (code, record["system"], record["ring"]["status"]) == (0, system.NAME, "ok")
    assert main(["doctor"]) == 0 and f"none on {system.NAME}" in capsys.readouterr().out
    assert run("preview", pictures, "-o", tmp_path / "sheet.png")[0] == 0
    assert vision.read_image(tmp_path / "sheet.png").any()
    write_shards(tmp_path, shards=1)
    assert run("index", tmp_path) == (0, {"shards": 1, "samples": 5, "warnings": []})
    assert (tmp_path / ".train-000.tar.shmring-index").is_file()
    for words in (["bench"], ["tune", pictures]):
        code, record = run(*words)
        assert code == 1 and "needs Linux" in record["error"]


def test_run_passes_on_arguments_and_the_exit_code(tmp_path):
    (script := tmp_path / "my script.py").write_text(
        "import sys, torch\n"
        "print(sys.argv[1:], len(list(torch.utils.data.DataLoader(range(6), 2))))\n"
        "sys.exit(7)\n"
    )
    done = python("-m", "shmring", "run", script, 'two "words"', "%PATH% & more")
    assert (done.returncode, done.stdout) == (7, "['two \"words\"', '%PATH% & more'] 3\n")
    assert "3 batches not through the ring" in done.stderr


shard = None


def keep_shard_in_a_global(worker):
    global shard
    shard = worker


def test_a_shard_in_a_global_variable_is_warned_of():
    options = {"num_workers": 2, "worker_init_fn": keep_shard_in_a_global}
    with pytest.warns(RuntimeWarning, match="sets the global variable shard"):
        list(shmring.torch.StatefulDataLoader(range(4), 2, **options))
