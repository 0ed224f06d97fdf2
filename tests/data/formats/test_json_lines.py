import gzip
import json
import os
import shutil

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import shmring.torch
from bench.file_server import serving
from shmring import RingLoader, ShmringError
from shmring._cli.main import main
from shmring.data import JsonLines
from shmring.data._formats import json_lines
from tests.data.formats.test_cures import AWKWARD, follow_advice

pytestmark = pytest.mark.rest

ROWS = [{"n": n, "text": f"猫\u2028 line\r\n{n}"} for n in range(20)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()


@pytest.mark.parametrize("tool", ["pandas", "polars", "duckdb", "datasets"])
def test_each_tools_file_gives_the_rows_that_it_was_given(tmp_path, tool):
    import pandas

    path, frame, module = tmp_path / "a.jsonl", pandas.DataFrame(ROWS), __import__(tool)
    if tool == "pandas":
        frame.to_json(path, orient="records", lines=True)
    elif tool == "polars":
        module.DataFrame(ROWS).write_ndjson(path)
    elif tool == "datasets":
        module.Dataset.from_list(ROWS).to_json(path)
    else:
        with module.connect(config={"autoinstall_known_extensions": False}) as connection:
            connection.register("frame", frame).execute(f"COPY frame TO '{path}' (FORMAT json)")
    with serving(tmp_path) as url:
        remote = JsonLines(f"{url}/a.jsonl")
        assert list(JsonLines(path)) == list(remote) == remote.__getitems__(range(20)) == ROWS


@settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.lists(st.sampled_from(["", " \t", '{"a": 1}', ' "猫" ', "{bad", "\ufeff7"]), max_size=9),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 30),
)
def test_boms_crlf_and_blank_lines_change_nothing_and_a_bad_line_has_its_number(
    tmp_path_factory, monkeypatch, lines, bom, newline, scan_bytes
):
    monkeypatch.setattr(json_lines, "_SCAN_BYTES", scan_bytes)
    lines.insert(len(lines) // 2, "null")
    path = tmp_path_factory.mktemp("lines") / "a.jsonl"
    path.write_bytes((bom + newline.join(lines)).encode())
    samples = JsonLines([path, path])
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()] * 2
    assert len(samples) == len(filled)
    for index, (number, line) in enumerate(filled):
        if line == "{bad":
            with pytest.raises(ShmringError, match=rf"a\.jsonl, line {number}: this is not JSON"):
                samples[index]
        else:
            assert samples[index] == json.loads(line.lstrip("\ufeff"))


@pytest.mark.filterwarnings("ignore:.*[Ss]kip")
@pytest.mark.parametrize("bad", [b'{"n": 1', b'{"n": "\xff"}', b"[" * 200_000, bytes(9)], ids=len)
def test_a_bad_line_costs_only_its_sample(tmp_path, bad):
    (tmp_path / "a.jsonl").write_bytes(b'{"n": 0}\n' + bad + b'\n{"n": 2}\n')
    with pytest.raises(ShmringError, match="line 2"):
        JsonLines(tmp_path)[1]
    with RingLoader(JsonLines(tmp_path), 3, num_workers=1, on_error="skip") as loader:
        assert [batch["n"].tolist() for batch in loader] == [[0, 2]]


def test_lines_may_be_arrays(tmp_path):
    (tmp_path / "a.jsonl").write_text('[{"role": "user"}]\n[]\n')
    assert list(JsonLines(tmp_path)) == [[{"role": "user"}], []]


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".jsonl.gz", gzip.compress(LINES), "compressed with gzip"),
        (".json.gz", gzip.compress(LINES), "compressed with gzip"),
        (".json", json.dumps(ROWS).encode() + b"\n", "one JSON array"),
        (".json", json.dumps(ROWS, indent=1, ensure_ascii=False).encode("utf-8-sig"), "array"),
        (".jsonl", b"[" + b",\n".join(LINES.splitlines()) + b"]", "one JSON array"),
        (".jsonl", LINES.decode().encode("utf-16"), "UTF-16"),
        (".jsonl", LINES.decode().encode("utf-32"), "UTF-32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_file_opens_after_the_advised_command(tmp_path, suffix, content, message):
    if message.startswith("UTF") and not shutil.which("iconv"):
        pytest.skip("iconv is not installed")
    (tmp_path / (AWKWARD + suffix)).write_bytes(content)
    with pytest.raises(ShmringError, match=message):
        JsonLines(tmp_path)
    follow_advice(lambda: JsonLines(tmp_path))
    assert list(JsonLines(tmp_path)) == ROWS and len(os.listdir(tmp_path)) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(ROWS[0], indent=1).encode(), "spread over several lines"),
        (b"PAR1\x15\0", "but a Parquet file"),
        (b"\1\0\2\0", "but binary data"),
        (b" \r\n", "There is no sample"),
        (b'1\n"' + b"a" * 999, "offset 2: a length of .* is past the limit"),
        (b"[" + b"1," * 999, "one JSON array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused_on_opening(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(json_lines, "_SCAN_BYTES", 100)
    monkeypatch.setattr(json_lines, "MOST_BYTES", 500)
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(ShmringError, match=message):
        JsonLines(tmp_path)


def test_json_files_are_data_only_where_there_are_no_others(tmp_path):
    (tmp_path / "a.json").write_text("1\n2\n")
    assert list(JsonLines(tmp_path)) == list(JsonLines(tmp_path / "*")) == [1, 2]
    (tmp_path / "b.jsonl").write_text("3\n")
    assert list(JsonLines(tmp_path)) == list(JsonLines(tmp_path / "*")) == [3]
    assert list(JsonLines(tmp_path / "*.json")) == [1, 2]


def test_the_command_saves_an_index_that_notices_a_changed_line(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "a.jsonl").write_bytes(LINES)
    (tmp_path / "notes.json.gz").write_bytes(gzip.compress(b"{}"))
    assert main(["index", str(tmp_path)]) == 0
    assert "20 samples in 1 shards" in capsys.readouterr().out
    monkeypatch.setattr(JsonLines, "_format", JsonLines._format._replace(scan=None))
    samples = JsonLines(path)
    path.write_bytes(LINES.replace(b'"n": 7', b'"n": 8'))
    assert samples[6] == ROWS[6]
    with pytest.raises(ShmringError, match="has changed since it was indexed"):
        samples[7]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (RingLoader, {"start_method": "spawn"}),
        (shmring.torch.DataLoader, {}),
        (torch.utils.data.DataLoader, {}),
    ],
)
@pytest.mark.usefixtures("picklable_locals")
def test_workers_decode_lines_from_a_url(tmp_path, kind, options):
    (tmp_path / "a.jsonl").write_bytes(LINES)
    with serving(tmp_path) as url:
        lines = JsonLines(f"{url}/a.jsonl", lambda row: 2 * row["n"])
        batches = list(kind(lines, 6, num_workers=2, **options))
    assert [n for batch in batches for n in batch.tolist()] == list(range(0, 40, 2))
