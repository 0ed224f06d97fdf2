"""s3fs against moto's server."""

import numpy as np
import pytest
import torch

from bench.file_server import serving
from shmring import RingLoader, ShmringError
from shmring._cli.main import main
from shmring.data import Documents, Parquet, TarShards, TFRecords, Tokens
from tests.data.formats.write_by_tools import FIRST, FOLDER, RECORDS
from tests.data.storage.faulty_server import PAGE, Scripted, next_answers, requests_to
from tests.data.writers import write_partitions, write_shards, write_tar

pytestmark = [pytest.mark.servers, pytest.mark.filterwarnings("error::UserWarning:shmring")]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_read_shards_and_leave_the_parents_client_working(
    tmp_path, moto, bucket, start_method
):
    wanted = write_shards(tmp_path, size=30_000)
    bucket.upload(tmp_path, "set/")
    shards = TarShards(bucket.url + "/set/", storage_options=moto)
    ours = RingLoader(shards, 4, num_workers=2, start_method=start_method)
    theirs = torch.utils.data.DataLoader(
        shards, 4, num_workers=1, multiprocessing_context=start_method
    )
    with ours:
        for loader in (ours, theirs):
            assert [jpg for batch in loader for jpg in batch["jpg"]] == [s["jpg"] for s in wanted]
    assert list(shards) == wanted


def test_every_form_of_source_sees_the_bucket_as_it_is_now(tmp_path, moto, bucket):
    bucket.client.put_object(Bucket=bucket.name, Key="a b+ü/")  # As a console makes a folder.
    for count in (2, 3):
        wanted = write_shards(tmp_path, count)
        bucket.upload(tmp_path, "a b+ü/")
        for name in ("a b+ü/", "a b+ü/*", "**/*.tar", f"a b+ü/train-{{000..00{count - 1}}}.tar"):
            assert list(TarShards(f"{bucket.url}/{name}", storage_options=moto)) == wanted


def test_an_index_that_is_uploaded_with_the_shards_is_used(tmp_path, moto, bucket, cache):
    wanted = write_shards(tmp_path)
    assert main(["index", str(tmp_path)]) == 0
    bucket.upload(tmp_path)
    assert list(TarShards(bucket.url + "/", storage_options=moto)) == wanted and not cache.exists()


def test_tfrecords_tokens_and_an_empty_file_are_read(moto, bucket):
    bucket.upload(FOLDER / "tensorflow" / "plain")
    bucket.client.put_object(Bucket=bucket.name, Key="empty.tfrecord")
    assert len(list(TFRecords(bucket.url + "/", storage_options=moto))) == RECORDS
    for tool in ("megatron", "datatrove", "dolma", "litdata"):
        bucket.upload(FOLDER / tool / "wide", f"{tool}/")
        with RingLoader(Tokens(f"{bucket.url}/{tool}/", 10, storage_options=moto), 6) as loader:
            assert (next(iter(loader)).ravel() == np.arange(60) + FIRST["wide"]).all()
        with pytest.raises(ShmringError, match="not uint16"):
            Tokens(f"{bucket.url}/{tool}/", 10, "uint16", storage_options=moto)


def test_workers_read_hives_folders_and_a_prefix_gives_documents(tmp_path, moto, bucket):
    wanted = write_partitions(tmp_path)
    for folder in tmp_path.iterdir():
        bucket.upload(folder, f"table/{folder.name}/")
    rows = Parquet(f"{bucket.url}/table/", storage_options=moto)
    with RingLoader(rows, None, num_workers=2) as loader:
        assert list(loader) == wanted
    bucket.upload(FOLDER / "megatron" / "wide")
    docs = Documents(f"{bucket.url}/text_document", storage_options=moto)
    assert docs[2][-1] == FIRST["wide"] + 59


def test_a_replaced_object_is_an_error_until_it_is_opened_anew(tmp_path, moto, bucket):
    def put(name, text):
        files = [("a.bin", bytes(40_000)), (name, text), ("z.bin", bytes(40_000))]
        bucket.upload(write_tar(tmp_path / "a.tar", files).parent)

    put("m.txt", b"old")
    shards = TarShards(bucket.url + "/a.tar", storage_options=moto)
    put("m.txt", b"old")  # The same content is the same version.
    assert shards[1]["txt"] == b"old"
    put("n.txt", b"new")
    with pytest.raises(ShmringError, match="has changed on the server"):
        shards[1]
    assert TarShards(bucket.url + "/a.tar", storage_options=moto)[1]["txt"] == b"new"


def test_a_presigned_url_is_read(tmp_path, bucket):
    wanted = write_shards(tmp_path, 1)
    bucket.upload(tmp_path, "day=1/")
    place = {"Bucket": bucket.name, "Key": "day=1/train-000.tar"}
    assert list(TarShards(bucket.client.generate_presigned_url("get_object", place))) == wanted


def test_what_is_missing_is_told_from_what_is_refused(tmp_path, moto, bucket, monkeypatch):
    wanted = write_shards(tmp_path, 1)
    bucket.upload(tmp_path)
    url = bucket.url + "/train-000.tar"
    for absent in (url + "x", bucket.url + "x/a.tar", bucket.url + "/absent/", bucket.url + "x/*"):
        with pytest.raises(FileNotFoundError):
            TarShards(absent, storage_options=moto)
    with pytest.raises(PermissionError, match="status 403"):
        TarShards(url, storage_options={**moto, "anon": True})
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(PermissionError, match='"anon": True'):
        TarShards(url, storage_options={**moto, "skip_instance_cache": True})
    bucket.client.put_object_acl(Bucket=bucket.name, Key="train-000.tar", ACL="public-read")
    assert list(TarShards(url, storage_options={**moto, "anon": True})) == wanted


def test_keys_in_the_url_or_the_endpoint_are_in_no_error(moto, short_pauses):
    endpoint = moto["endpoint_url"].replace("//", "//me:hunter2@")
    for url, options in [
        ("s3://me:hunter2/hunter2@bucket/a.tar", moto),
        ("s3://bucket/a.tar", {"endpoint_url": endpoint}),
    ]:
        with pytest.raises(OSError, match=r"s3://bucket/a\.tar") as caught:
            TarShards(url, storage_options=options)
        assert "hunter2" not in f"{caught.value} {caught.value.__context__}"


def test_s3fs_gives_no_error_page_as_data_and_waits_as_asked(tmp_path, pauses):
    """moto cannot be made to fail, so this server is ours."""
    pytest.importorskip("s3fs")
    (tmp_path / "bucket").mkdir()
    np.arange(100, dtype="<u2").tofile(tmp_path / "bucket" / "a")
    slow_down = (503, {"Retry-After": "40"}, "<Error><Code>SlowDown</Code></Error>")
    with serving(tmp_path, handler=Scripted) as url:
        options = {"endpoint_url": url}
        tokens = Tokens("s3://bucket/a", 10, "uint16", storage_options=options)
        next_answers(tmp_path, slow_down, PAGE)
        assert tokens[1].tolist() == list(range(10, 20))
        assert pauses[0] == 40 and requests_to(tmp_path) == [["/bucket/a", 20]] * 3
        next_answers(tmp_path, *[slow_down] * 7)
        with pytest.raises(ShmringError, match=r"in 7 tries \(status 503 SlowDown\)"):
            Tokens("s3://bucket/*", 10, "uint16", storage_options=options)
