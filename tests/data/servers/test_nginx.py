import base64
import gc
import hashlib
import multiprocessing
import os
import shutil
import ssl
import sys
from urllib.parse import quote

import numpy as np
import pytest

from shmring import RingLoader, ShmringError
from shmring._cli.main import main
from shmring.data import Parquet, TarShards, TFRecords, Tokens
from tests.data.formats.write_by_tools import FIRST, FOLDER, RECORDS
from tests.data.servers.nginx import PASSWORD, SIGNING_KEY
from tests.data.writers import write_partitions, write_shards, write_tar

pytestmark = [pytest.mark.servers, pytest.mark.filterwarnings("error::UserWarning")]


def bytes_sent(nginx):
    return sum(request["bytes"] for request in nginx.take_requests())


def signed(nginx, path, expires):
    target = f"/signed/{path}?credential=a%2Fb&expires={expires}"
    digest = hashlib.md5(f"GET {target} {SIGNING_KEY}".encode()).digest()
    return f"{nginx.url}{target}&signature={base64.urlsafe_b64encode(digest).decode().rstrip('=')}"


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_read_a_folder_and_leave_the_parents_client_working(tmp_path, nginx, start_method):
    wanted = write_shards(tmp_path, size=30_000)
    shards = TarShards(nginx.url + "/")
    with RingLoader(shards, 4, num_workers=2, start_method=start_method) as loader:
        assert [image for batch in loader for image in batch["jpg"]] == [s["jpg"] for s in wanted]
    assert list(shards) == wanted


def test_a_fork_leaves_the_client_of_a_dropped_dataset_working(tmp_path, nginx, pauses):
    wanted = write_shards(tmp_path, 1)

    def reads_right():
        samples = list(TarShards(nginx.url + "/train-000.tar"))
        gc.collect()
        return samples == wanted

    assert reads_right()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not reads_right()))
    child.start()
    child.join(60)
    assert child.exitcode == 0 and reads_right() and pauses == []


def test_globs_find_files_with_awkward_names(tmp_path, nginx):
    names = ["a b&c'd.tar", "date=1/100%.tar", "date=1/why?#.tar", "猫+[1].tar"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_tar(tmp_path / name, [("a.txt", name.encode())])
    assert sorted(sample["txt"].decode() for sample in TarShards(f"{nginx.url}/**/*.tar")) == names
    for name in (names[0], names[1], names[3]):  # As a person would type them.
        assert TarShards(f"{nginx.url}/{name}")[0]["txt"] == name.encode()


def test_tfrecords_tokens_and_an_empty_file_are_read(tmp_path, nginx):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tensorflow" / "plain" / "empty.tfrecord").touch()
    assert len(list(TFRecords(f"{nginx.url}/tensorflow/plain/"))) == RECORDS
    for tool in ("megatron", "datatrove", "dolma", "litdata"):
        assert Tokens(f"{nginx.url}/{tool}/wide/", 10)[5][9] == FIRST["wide"] + 59


def test_hives_folders_are_followed(tmp_path, nginx):
    wanted = write_partitions(tmp_path)
    assert list(Parquet(nginx.url + "/")) == wanted


def test_https_checks_the_certificate(tmp_path, nginx, short_pauses):
    wanted, url = write_shards(tmp_path), nginx.secure_url + "/"
    trusting = ssl.create_default_context(cafile=nginx.certificate)
    assert list(TarShards(url, storage_options={"ssl": trusting})) == wanted
    with pytest.raises(ShmringError, match="certificate"):
        TarShards(url)


def test_a_password_in_the_url_or_the_options_is_sent(tmp_path, nginx):
    wanted, url = write_shards(tmp_path), nginx.url + "/private/"
    assert list(TarShards(url.replace("//", f"//me:{quote(PASSWORD, safe='')}@"))) == wanted
    headers = {"Authorization": "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()}
    for options in ({"headers": headers}, {"client_kwargs": {"headers": headers}}):
        assert list(TarShards(url, storage_options=options)) == wanted
    with pytest.raises(PermissionError, match="status 401") as caught:
        TarShards(url.replace("//", "//me:mistaken@"))
    assert "mistaken" not in str(caught.value)


def test_a_signed_url_arrives_as_signed_and_a_new_signature_needs_no_new_index(tmp_path, nginx):
    wanted = write_shards(tmp_path, 1, size=200_000)
    (tmp_path / "train-000.tar").rename(tmp_path / "a=b+c@d.tar")
    assert list(TarShards(signed(nginx, "a%3Db%2Bc%40d.tar", 1))) == wanted
    assert bytes_sent(nginx) > 1_000_000
    assert len(TarShards(signed(nginx, "a%3Db%2Bc%40d.tar", 2))) == 5
    assert bytes_sent(nginx) < 40_000


def test_an_index_beside_the_shard_and_one_sample_are_all_that_is_fetched(tmp_path, nginx):
    wanted = write_shards(tmp_path, 1, 300, 10_000)
    assert main(["index", str(tmp_path)]) == 0
    shards = TarShards(nginx.url + "/train-000.tar")
    assert bytes_sent(nginx) < 40_000
    assert shards[150] == wanted[150] and bytes_sent(nginx) < 12_000


@pytest.mark.parametrize("way", ["", "/no-etag"])
def test_a_replaced_file_is_an_error_until_it_is_opened_anew(tmp_path, nginx, way):
    filler = [("a.bin", bytes(40_000)), ("z.bin", bytes(40_000))]
    os.utime(write_tar(tmp_path / "a.tar", [filler[0], ("m.txt", b"old"), filler[1]]), (1, 1))
    shards = TarShards(f"{nginx.url}{way}/a.tar")
    write_tar(tmp_path / "a.tar", [filler[0], ("n.txt", b"new"), filler[1]])
    with pytest.raises(ShmringError, match="has changed on the server"):
        shards[1]
    assert TarShards(f"{nginx.url}{way}/a.tar")[1]["txt"] == b"new"


def test_a_limit_of_requests_is_waited_out(tmp_path, nginx, short_pauses):
    np.arange(100, dtype="<u2").tofile(tmp_path / "a")
    tokens = Tokens(nginx.url + "/limited/a", 10, "uint16")
    assert [tokens[number][0] for number in range(4)] == [0, 10, 20, 30]


def test_a_missing_file_a_stopped_server_and_one_without_ranges_are_told_apart(
    tmp_path, nginx, short_pauses
):
    write_shards(tmp_path, 1)
    for name in ("absent.tar", "absent/", "absent-*.tar"):
        with pytest.raises(FileNotFoundError):
            TarShards(f"{nginx.url}/{name}")
    with pytest.raises(ValueError, match="ignores requests for a range"):
        TarShards(nginx.url + "/no-ranges/train-000.tar")
    nginx.stop()
    for name in ("train-000.tar", "", "*.tar"):
        with pytest.raises(ShmringError, match="could not be read in 7 tries"):
            TarShards(f"{nginx.url}/{name}")
