"""What Parquet files from each tool read as, and which are refused."""

import datetime as dt
import os
import pickle
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.file_server import serving
from shmring import RingLoader, ShmringError, data
from shmring.data._formats import parquet_files
from tests.data.storage.faulty_server import Scripted, next_answers, requests_to

pytestmark = [pytest.mark.rest, pytest.mark.filterwarnings("error::UserWarning")]

NOON = dt.datetime(2024, 2, 29, 12, 0, 1)
ROWS = [
    {"id": 2**60 + 1, "x": 0.5, "ok": True, "text": "猫", "raw": b"\0\xff", "ids": [1, 2, 3]},
    {"id": -1, "x": -2.0, "ok": False, "text": "", "raw": b"", "ids": []},
    {"id": 0, "x": 1e300, "ok": True, "text": None, "raw": b"a", "ids": [4]},
]
for number, row in enumerate(ROWS):
    row |= {"when": NOON, "meta": {"tags": ["a"] * number, "score": number or None}}


def plain(value):
    """As pyarrow's `to_pylist` would give it."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def by_pyarrow(path):
    pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=2)


def by_pyarrow_as_spark_would(path):
    options = {"flavor": "spark", "store_schema": False, "use_compliant_nested_type": False}
    pq.write_table(pa.Table.from_pylist(ROWS), path, compression="gzip", **options)


def by_polars(path):
    import polars

    frame = polars.from_arrow(pa.Table.from_pylist(ROWS))
    frame.cast({"text": polars.Categorical}).write_parquet(path)


def by_pandas(path):
    import pandas

    pandas.DataFrame(ROWS, index=[7, 3, 9]).astype({"text": "category"}).to_parquet(path)


def by_duckdb(path):
    import duckdb

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.from_arrow(pa.Table.from_pylist(ROWS)).write_parquet(str(path))


def by_datasets(path):
    import datasets

    datasets.Dataset.from_list(ROWS).to_parquet(path)


WRITERS = [by_pyarrow, by_pyarrow_as_spark_would, by_polars, by_pandas, by_duckdb, by_datasets]


@pytest.fixture(scope="module")
def by_all_tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    for writer in WRITERS:
        writer(folder / f"{writer.__name__}.parquet")
    return folder


@pytest.mark.parametrize("writer", WRITERS)
def test_each_tools_file_gives_the_rows_that_it_was_given(by_all_tools, writer):
    path = by_all_tools / f"{writer.__name__}.parquet"
    with serving(by_all_tools) as url:
        for rows in data.Parquet(path), data.Parquet(f"{url}/{path.name}"):
            assert plain(list(rows)) == plain(rows.__getitems__([0, 1, -1])) == ROWS
            assert list(rows[0]) == list(ROWS[0]) and rows[1]["ids"].dtype == np.int64
            assert rows.lengths("ids").tolist() == [3, 0, 1]


def test_files_of_different_tools_make_one_dataset(by_all_tools):
    rows = data.Parquet(by_all_tools)
    assert plain(list(rows)) == ROWS * len(WRITERS)
    assert plain(list(pickle.loads(pickle.dumps(rows)))) == ROWS * len(WRITERS)


TENSOR = pa.fixed_shape_tensor(pa.int8(), [1, 2])
ZONED = dt.datetime(2024, 1, 1, 9, tzinfo=dt.timezone(dt.timedelta(hours=9)))


@pytest.mark.parametrize(
    ("kind", "stored", "wanted"),
    [
        (pa.uint64(), 2**64 - 1, np.uint64(2**64 - 1)),
        (pa.int8(), -3, np.int8(-3)),
        (pa.float16(), np.float16(1.5), np.float16(1.5)),
        (pa.float32(), float("nan"), np.float32("nan")),
        (pa.bool_(), False, np.False_),
        (pa.large_string(), "é", "é"),
        (pa.string_view(), "a string of over twelve bytes", "a string of over twelve bytes"),
        (pa.binary(2), b"a\0", b"a\0"),
        (pa.dictionary(pa.int8(), pa.string()), "cat", "cat"),
        (pa.timestamp("ns"), 10**18 + 1, np.datetime64(10**18 + 1, "ns")),
        (pa.timestamp("ms", "Asia/Tokyo"), ZONED, np.datetime64("2024-01-01T00", "ms")),
        (pa.date32(), dt.date(9999, 1, 1), np.datetime64("9999-01-01")),
        (pa.time32("ms"), dt.time(0, 0, 2), np.timedelta64(2000, "ms")),
        (pa.time64("ns"), 5, np.timedelta64(5, "ns")),
        (pa.duration("us"), -5, np.timedelta64(-5, "us")),
        (pa.decimal128(30, 2), Decimal("1" * 27 + ".10"), Decimal("1" * 27 + ".10")),
        (pa.list_(pa.float32(), 2), [1, 2], np.array([1, 2], np.float32)),
        (pa.large_list(pa.uint16()), [], np.array([], np.uint16)),
        (pa.list_(pa.bool_()), [True], np.array([True])),
        (pa.list_(pa.int64()), [2**62 + 1, None], [np.int64(2**62 + 1), None]),
        (pa.list_(pa.list_(pa.int8())), [[1, 2], [3, 4]], np.int8([[1, 2], [3, 4]])),
        (pa.list_(pa.list_(pa.int8())), [[1, 2], [3]], [np.int8([1, 2]), np.int8([3])]),
        (pa.list_(pa.null()), [], []),
        (pa.map_(pa.string(), pa.int8()), [("a", None)], [("a", None)]),
        (TENSOR, [1, 2], np.int8([1, 2])),
        (pa.null(), None, None),
    ],
    ids=lambda value: str(value) if isinstance(value, pa.DataType) else "",
)
def test_each_type_gives_its_value_and_a_null_gives_none(tmp_path, kind, stored, wanted):
    column = pa.array([stored, stored, None, stored], kind)
    rows = data.Parquet(write(tmp_path / "a.parquet", {"v": column}, row_group_size=2))
    assert repr([row["v"] for row in rows]) == repr([wanted, wanted, None, wanted])


def nested_types():
    leaves = [
        (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
        (pa.bool_(), st.booleans()),
        (pa.string(), st.text("a猫", max_size=3)),
    ]

    def or_null(values):
        return st.one_of(values, values, st.none())

    def in_list(inner):
        return pa.list_(inner[0]), st.lists(or_null(inner[1]), max_size=2)

    def in_struct(a, b):
        values = st.fixed_dictionaries({"a": or_null(a[1]), "b": or_null(b[1])})
        return pa.struct({"a": a[0], "b": b[0]}), values

    return st.recursive(
        st.sampled_from(leaves),
        lambda inner: inner.map(in_list) | st.builds(in_struct, inner, inner),
        max_leaves=4,
    ).map(lambda found: (found[0], or_null(found[1])))


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(nested_types(), st.integers(1, 5), st.data())
def test_nulls_at_any_depth_stay_nulls(tmp_path_factory, nested, group_rows, draws):
    values = draws.draw(st.lists(nested[1], min_size=1, max_size=6))
    path = tmp_path_factory.mktemp("nested") / "a.parquet"
    write(path, {"v": pa.array(values, nested[0])}, row_group_size=group_rows)
    assert [plain(row["v"]) for row in data.Parquet(path)] == values


@pytest.mark.parametrize(
    "columns",
    [["n", "pair", "when", "ok"], ["text"], ["raw", "n", "text"], ["gaps", "n"], ["ragged"]],
    ids=" ".join,
)
def test_gathered_columns_equal_collated_rows(tmp_path, monkeypatch, columns):
    monkeypatch.setattr(parquet_files, "_PIECE_ROWS", 7)
    n = np.arange(100, dtype=np.int16)
    table = {"n": n, "pair": [[k, -k] for k in n], "when": n.astype("M8[ms]"), "ok": n % 3 == 0}
    table |= {"text": [f"é{k}" for k in n], "raw": [bytes(int(k)) for k in n]}
    table |= {
        "gaps": [None if k == 41 else k for k in n],
        "ragged": [[k] * (1 + k // 60) for k in n],
    }
    path = write(tmp_path / "a.parquet", table, row_group_size=20)

    def batches(rows):
        sampler = [[99, 60, 60, 77], [0, 59, 21, 7, 6], [41, 40], [20]]
        with RingLoader(rows, batch_sampler=sampler, num_workers=0) as loader:
            return repr(list(loader))

    assert batches(data.Parquet(path, columns)) == batches(data.Parquet(path, columns, dict))
    gathered = data.Parquet(path, columns)._columns(np.array([99, 41, 0]))
    assert (gathered is None) == ("gaps" in columns or "ragged" in columns)


def test_a_null_among_numbers_reaches_the_batch_as_none(tmp_path):
    rows = data.Parquet(write(tmp_path / "a.parquet", {"n": [1, None, 2**62 + 1]}))
    with RingLoader(rows, 3, num_workers=1) as loader:
        assert [batch["n"] for batch in loader] == [[1, None, 2**62 + 1]]


def test_a_subclass_gets_its_own_getitem(tmp_path):
    class Doubled(data.Parquet):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)["n"]

    with RingLoader(Doubled(write(tmp_path / "a.parquet", {"n": [1, 2]})), 2) as loader:
        assert next(iter(loader)).tolist() == [2, 4]


def test_columns_are_chosen_by_their_whole_name(tmp_path):
    path = write(tmp_path / "a.parquet", {"a": [{"b": 1, "c": 2}], "a.b": [3], "z": [4]})
    assert list(data.Parquet(path, ["z", "a.b"])[0].items()) == [("z", 4), ("a.b", 3)]
    assert data.Parquet(path, ["a"])[0] == {"a": {"b": 1, "c": 2}}
    with pytest.raises(ShmringError, match=r"a.parquet has no column 'y'. It has \['a', 'a.b'"):
        data.Parquet(path, ["y"])
    for columns in "z", [], [0]:
        with pytest.raises(TypeError, match="columns must be a list"):
            data.Parquet(path, columns)


def test_pandas_named_index_is_a_column_and_its_unnamed_one_only_on_request(tmp_path):
    import pandas

    frame = pandas.DataFrame({"n": [1, 2, 3]}, index=[7, 3, 9])
    frame.to_parquet(tmp_path / "unnamed.parquet")
    frame.rename_axis("user").to_parquet(tmp_path / "named.parquet")
    assert data.Parquet(tmp_path / "named.parquet")[0] == {"n": 1, "user": 7}
    assert data.Parquet(tmp_path / "unnamed.parquet")[0] == {"n": 1}
    name = "__index_level_0__"
    assert data.Parquet(tmp_path / "unnamed.parquet", [name])[0] == {name: 7}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"n": [1], "v": [0.5]}, "'v' is int64 in .*a.parquet, but double in .*b.parquet"),
        ({"n": [1]}, "'v' is int64 in .*a.parquet, but missing in .*b.parquet"),
        ({"n": [1], "v": [1], "w": [1]}, "'w' is missing in .*a.parquet, but int64 in .*b.parquet"),
    ],
)
def test_files_whose_columns_differ_are_both_named(tmp_path, other, message):
    write(tmp_path / "a.parquet", {"v": [0], "n": [0]})
    write(tmp_path / "b.parquet", other)
    with pytest.raises(ShmringError, match=message):
        data.Parquet(tmp_path)
    assert list(data.Parquet(tmp_path, ["n"])) == [{"n": 0}, {"n": 1}]


@pytest.mark.parametrize("nulls_first", [False, True])
def test_a_file_that_has_only_nulls_in_a_column_joins_the_others(tmp_path, nulls_first):
    import pandas as pd

    parts = [
        [{"note": "a", "score": 2, "ids": [1, 2], "chat": [{"role": "user", "name": "x"}]}],
        [{"note": None, "score": None, "ids": [], "chat": [{"name": None, "role": "user"}]}],
    ][:: -1 if nulls_first else 1]
    for number, part in enumerate(parts):
        pd.DataFrame(part).to_parquet(tmp_path / f"{number}.parquet")
    rows, wanted = data.Parquet(tmp_path), parts[0] + parts[1]
    assert plain(list(rows)) == wanted
    assert rows.lengths("ids").tolist() == [len(row["ids"]) for row in wanted]
    with RingLoader(data.Parquet(tmp_path, ["note", "score"]), 2, num_workers=1) as loader:
        assert next(iter(loader)) == {key: [r[key] for r in wanted] for key in ("note", "score")}


def test_a_file_of_nulls_hides_no_difference_between_the_others(tmp_path):
    for name, value in {"a": None, "b": [], "c": [1], "d": ["one"]}.items():
        write(tmp_path / f"{name}.parquet", {"v": [value]})
    with pytest.raises(ShmringError, match=r"int64> in .*c\.parquet, but list<string> in .*d\.p"):
        data.Parquet(tmp_path)
    with pytest.raises(ShmringError, match=r"Sample 0, in .*a\.parquet, has a null for 'v'"):
        data.Parquet(tmp_path / "[abc].parquet").lengths("v")


@pytest.mark.parametrize("collate_fn", [None, data.pad])
def test_a_structs_fields_go_by_name_whatever_their_order(tmp_path, collate_fn):
    write(tmp_path / "a.parquet", {"v": [{"x": 1, "y": 2}]})
    write(tmp_path / "b.parquet", {"v": [{"y": 4, "x": 3}]})
    with RingLoader(data.Parquet(tmp_path), 2, num_workers=1, collate_fn=collate_fn) as loader:
        assert plain(next(iter(loader))) == {"v": {"x": [1, 3], "y": [2, 4]}}


def test_a_type_that_pyarrow_lacks_is_not_taken_for_damage(tmp_path):
    import polars as pl

    pl.DataFrame({"v": pl.Series([2**100], dtype=pl.Int128)}).write_parquet(tmp_path / "a.parquet")
    with pytest.raises(ShmringError, match=r"a\.parquet .* more than 64 bits.* without it"):
        data.Parquet(tmp_path)


def test_empty_files_and_row_groups_are_passed_over(tmp_path):
    write(tmp_path / "a.parquet", {"other": []})
    with pytest.raises(ShmringError, match=r"no row in .*a\.parquet"):
        data.Parquet(tmp_path)
    table = pa.table({"ids": [[1], [2, 3]]})
    with pq.ParquetWriter(tmp_path / "b.parquet", table.schema) as writer:
        for part in table[:0], table[:1], table[:0], table[1:]:
            writer.write_table(part)
    rows = data.Parquet(tmp_path)
    assert plain(list(rows)) == table.to_pylist() and rows.lengths("ids").tolist() == [1, 2]


def test_lengths_refuses_nulls_and_what_is_no_list(tmp_path):
    columns = {"a": [[1], [None, 2], []], "b": [[1], [], None], "text": ["a"] * 3}
    rows = data.Parquet(write(tmp_path / "a.parquet", columns, row_group_size=2), ["text"])
    assert rows.lengths("a").tolist() == [1, 2, 0] and rows.lengths("a").dtype == np.int64
    with pytest.raises(ShmringError, match=r"Sample 2, in .*a\.parquet, has a null for 'b'"):
        rows.lengths("b")
    with pytest.raises(TypeError, match="'text' holds string"):
        rows.lengths("text")
    with pytest.raises(ShmringError, match="has no column 'c'"):
        rows.lengths("c")


@pytest.mark.parametrize("tool", ["pyarrow", "polars", "duckdb"])
def test_hives_folders_become_columns(tmp_path, tool):
    table = pa.table({"n": [0, 1, 2], "year": [0, 2024, 2024], "zip": ["a/b c", "01", None]})
    folder = tmp_path / "table"
    if tool == "pyarrow":
        pq.write_to_dataset(table, folder, ["year", "zip"])
    elif tool == "polars":
        __import__(tool).from_arrow(table).write_parquet(folder, partition_by=["year", "zip"])
    else:
        relation = __import__(tool).from_arrow(table)
        relation.write_parquet(str(folder), partition_by=["year", "zip"])
    write(folder / "_temporary" / "0.parquet", {"n": [9]})
    for source in folder, f"{folder}/year=*/*/*.parquet", f"file://{folder}/":
        rows = sorted(plain(list(data.Parquet(source))), key=lambda row: row["n"])
        assert rows == table.to_pylist()
    assert [row["year"] for row in data.Parquet(folder, ["year"])] == [0, 2024, 2024]


@pytest.mark.parametrize("log", ["_delta_log", ".hoodie"])
def test_the_folder_of_a_table_with_a_log_is_refused(tmp_path, log):
    path = write(tmp_path / "year=1" / "a.parquet", {"n": [1]})
    (tmp_path / log).mkdir()
    for source in tmp_path, f"file://{tmp_path}/":
        with pytest.raises(ShmringError, match=f"has a {log}.* may have dropped"):
            data.Parquet(source)
    assert len(data.Parquet([path])) == 1


def test_a_hugging_face_image_column_works_in_images(tmp_path):
    import datasets
    from PIL import Image

    from shmring import vision

    pictures = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(6)}
    columns = {"image": list(map(Image.fromarray, pictures)), "label": list(range(6))}
    table = datasets.Dataset.from_dict(columns, datasets.Features(features))
    table.to_parquet(tmp_path / "a.parquet", batch_size=2)
    images = vision.Images(data.Parquet(tmp_path), [vision.CenterCrop(8)], "image", "label")
    with RingLoader(images, 6, shuffle=True, num_workers=2) as loader:
        ((batch, labels),) = loader
    assert sorted(labels) == list(range(6)) and np.array_equal(batch, pictures[labels])


def test_a_large_row_group_is_decoded_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_files, "_PIECE_BYTES", 100_000)
    blobs = [np.random.default_rng(n).bytes(9000) for n in range(300)]
    write(tmp_path / "a.parquet", {"image": [{"bytes": b} for b in blobs]}, write_batch_size=8)
    with serving(tmp_path) as url:
        for rows in data.Parquet(tmp_path), data.Parquet(f"{url}/a.parquet"):
            assert [row["image"]["bytes"] for row in rows] == blobs
            assert max(size for _, size in rows._table.pieces(0)) < 110_000
    monkeypatch.setattr(parquet_files, "memory_limit", lambda: (1 << 20, 1 << 20))
    with pytest.raises(ShmringError, match=r"row group 0 has 2,7.* smaller row groups"):
        data.Parquet(tmp_path)[0]


def test_values_that_repeat_are_decoded_in_pieces_too(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_files, "_PIECE_BYTES", 100_000)
    rows = data.Parquet(write(tmp_path / "a.parquet", {"mask": [np.ones(1000, np.int64)] * 100}))
    assert max(size for _, size in rows._table.pieces(0)) < 110_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda whole: whole[:-9], "The footer of .*a.parquet cannot be decoded"),
        (lambda whole: b"", "The footer of .*a.parquet cannot be decoded"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1", "but a Git LFS pointer"),
        (lambda whole: b"a,b\n1,2\n" * 9, "this is not a Parquet file"),
    ],
)
def test_what_is_no_whole_parquet_file_is_refused_on_opening(tmp_path, content, message):
    path = write(tmp_path / "a.parquet", {"n": [1]})
    path.write_bytes(content(path.read_bytes()))
    with pytest.raises(ShmringError, match=message):
        data.Parquet(path)


@pytest.mark.filterwarnings("ignore:.*[Ss]kip")
@pytest.mark.usefixtures("forked_workers")
def test_a_damaged_row_group_costs_only_its_rows_and_is_fetched_once(tmp_path):
    options = {"row_group_size": 10, "write_page_checksum": True, "compression": None}
    path = write(tmp_path / "a.parquet", {"n": range(30)}, use_dictionary=False, **options)
    path.write_bytes(path.read_bytes().replace(np.int64([14, 15]).tobytes(), bytes(16)))
    with serving(tmp_path, handler=Scripted) as url:
        rows = data.Parquet(f"{url}/a.parquet")
        next_answers(tmp_path)
        with pytest.raises(ShmringError, match=r"a\.parquet, row group 1 cannot be decoded"):
            rows[12]
        with RingLoader(rows, 8, num_workers=2, on_error="skip") as loader:
            assert [n for batch in loader for n in batch["n"]] == [*range(10), *range(20, 30)]
    assert len(requests_to(tmp_path)) == 3


def test_a_server_is_asked_only_for_the_chosen_columns_and_its_faults_are_not_kept(tmp_path):
    noise = [os.urandom(200_000) for _ in range(4)]
    write(tmp_path / "a.parquet", {"n": range(4), "big": noise}, row_group_size=2)
    with serving(tmp_path, handler=Scripted) as url:
        rows = data.Parquet(f"{url}/a.parquet", ["n"])
        next_answers(tmp_path, (403, {}, ""))
        with pytest.raises(PermissionError):
            rows[0]
        assert [row["n"] for row in rows] == [0, 1, 2, 3]
    assert [size < 1000 for _, size in requests_to(tmp_path)] == [True] * 3


@pytest.mark.parametrize("how", ["overwritten", "renamed", "served"])
def test_a_replaced_file_never_gives_its_new_rows(tmp_path, how):
    path = write(tmp_path / "a.parquet", {"n": [1, 2, 3]}, row_group_size=1)
    os.utime(path, (0, 0))
    with serving(tmp_path) as url:
        rows = data.Parquet(f"{url}/a.parquet" if how == "served" else path)
        copy = pickle.loads(pickle.dumps(rows))
        if how == "renamed":
            write(tmp_path / "new", {"n": [4, 5, 6]}, row_group_size=1).replace(path)
        else:
            assert rows[0] == {"n": 1}
            write(path, {"n": [4, 5, 6]}, row_group_size=1)
        for dataset in rows, copy:
            with pytest.raises(ShmringError, match=r"a\.parquet.* has changed"):
                dataset[1]


def test_pyarrow_is_imported_only_when_needed_and_its_absence_names_the_extra(tmp_path):
    code = (
        "import sys; from shmring import data; assert 'pyarrow' not in sys.modules;"
        "sys.modules['pyarrow'] = None; data.Parquet('a.parquet')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert b"the `parquet` extra" in result.stderr and b"pip install pyarrow" in result.stderr
