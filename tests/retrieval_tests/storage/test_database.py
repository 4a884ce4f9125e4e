"""Tests of durability, concurrent access and the file format."""

import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pytest

from keras_ese.errors import ConfigError, ShapeIndexError
from retrieval import Filter, ShapeIndex

# Prints the name of each source after `add` has returned.
WRITER_SCRIPT = """
import resource, sys
import numpy as np
from retrieval import ShapeIndex
path, prefix = sys.argv[1:3]
source_count, max_file_bytes = map(int, sys.argv[3:])
resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
rng = np.random.default_rng(0)
with ShapeIndex(path) as index:
    for source_index in range(source_count):
        index.add(rng.random((20, 30, 2)), f"{prefix} {source_index}")
        index.add(rng.random((20, 30, 2)), "replaced")
        print(prefix, source_index, flush=True)
"""

# Prints the numbers of shapes and of matches for each input line, as a user other than root.
READER_SCRIPT = """
import os, sys, tempfile
from retrieval import ShapeIndex
with tempfile.TemporaryDirectory() as directory, ShapeIndex(directory) as index:
    index.search(index.add([[[0, 0], [9, 0], [0, 9]]])[0])  # Load every module as the owner.
if os.getuid() == 0:
    os.setuid(65534)
index = None
for _ in sys.stdin:
    index = index or ShapeIndex(sys.argv[1], create=False)
    print(len(index), len(index.search(1, 1000)), flush=True)
"""


def start_writer(path, prefix, source_count, max_file_bytes=-1):
    arguments = [str(path), prefix, str(source_count), str(max_file_bytes)]
    command = [sys.executable, "-c", WRITER_SCRIPT, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def assert_index_is_consistent(path, acknowledged_names):
    """Assert that the index has every acknowledged source, and no partially written source."""
    with ShapeIndex(path) as index:
        names = [source.name for source in index.list_sources()]
        assert acknowledged_names and set(acknowledged_names) <= set(names)
        assert len(index) == len(index.vectors()[0]) == 20 * len(names)
        for name in names:
            shapes = index.shapes(Filter(source=name))
            assert len(shapes) == 20 and index.search(shapes[0], 1)[0].distance == 0


def test_add_after_repeated_kills_preserves_acknowledged_sources(tmp_path):
    acknowledged_names = []
    for iteration in range(int(os.environ.get("KERAS_ESE_KILLS", 4))):
        process = start_writer(tmp_path, f"writer{iteration}", 10_000)
        acknowledged_names.append(process.stdout.readline().strip())
        time.sleep(random.Random(iteration).uniform(0, 0.05))
        process.kill()
        acknowledged_names += process.communicate()[0].splitlines()
    assert_index_is_consistent(tmp_path, acknowledged_names)


def test_add_on_full_disk_preserves_committed_shapes(tmp_path):
    stdout, stderr = start_writer(tmp_path, "source", 10_000, max_file_bytes=600_000).communicate()
    assert "ShapeIndexError: Cannot use the index" in stderr
    assert_index_is_consistent(tmp_path, stdout.splitlines())


def test_search_during_concurrent_writes_reads_complete_transactions(tmp_path, generate_blobs):
    path = tmp_path / "new"
    writers = [start_writer(path, prefix, 15) for prefix in "ab"]
    writers[0].stdout.readline()
    with ShapeIndex(path) as reader:
        while any(process.poll() is None for process in writers):
            assert len(reader.search(generate_blobs(1)[0], 1000)) % 20 == 0
            time.sleep(0.02)
        assert [process.communicate()[1] for process in writers] == ["", ""]
        assert len(reader.search(generate_blobs(1)[0], 1000)) == 31 * 20
    names = [f"{prefix} {source_index}" for prefix in "ab" for source_index in range(15)]
    assert_index_is_consistent(path, names)


def test_index_shared_by_threads_returns_each_added_shape(index, generate_blobs):
    def add_and_search(seed):
        polygons = generate_blobs(5, seed)
        return index.add(polygons)[0] == index.search(polygons[0])[0].id

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(add_and_search, range(20)))


def test_open_on_non_index_path_raises_and_modifies_no_file(tmp_path):
    for directory in ("text", "foreign"):
        (tmp_path / directory).mkdir()
    (tmp_path / "text/shapes.sqlite").write_text("notes " * 100)
    with closing(sqlite3.connect(tmp_path / "foreign/shapes.sqlite")) as connection:
        connection.execute("CREATE TABLE unrelated (x)")
    expected_contents = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    for relative_path in ("", "text", "foreign", "text/shapes.sqlite"):
        with pytest.raises(ShapeIndexError, match=r"not a (shape index|database)"):
            ShapeIndex(tmp_path / relative_path)
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == expected_contents


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"create": False}, ShapeIndexError, "no shape index"),
        ({"descriptor": "invarient"}, ConfigError, "invarient"),
        ({"descriptor": "coefficients"}, ConfigError, "codec"),
        ({"sensitive_to": "x"}, ConfigError, "sensitive_to"),
    ],
)
def test_failed_open_creates_no_directory(tmp_path, options, error_type, message):
    with pytest.raises(error_type, match=message):
        ShapeIndex(tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_reopened_index_keeps_descriptor_and_rejects_different_one(tmp_path):
    ShapeIndex(tmp_path, sensitive_to=["size", "mirroring"]).close()
    with ShapeIndex(tmp_path) as index:
        assert index.info()["sensitive_to"] == ["mirroring", "size"]
    with pytest.raises(ShapeIndexError, match="sensitive to mirroring, size"):
        ShapeIndex(tmp_path, sensitive_to=[])


def test_open_with_newer_format_raises_index_error(tmp_path):
    ShapeIndex(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / "shapes.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 3")
    with pytest.raises(ShapeIndexError, match=r"format 3.*Upgrade"):
        ShapeIndex(tmp_path)


@pytest.mark.parametrize("descriptor", ["invariant", "coefficients"])
def test_format_1_index_opens_and_matches_recomputed_vectors(tmp_path, descriptor):
    script = Path(__file__).with_name(f"format_1_{descriptor}.sql").read_text()
    with closing(sqlite3.connect(tmp_path / "shapes.sqlite")) as connection:
        connection.executescript(script)
    with ShapeIndex(tmp_path) as index:
        shapes = index.shapes()
        assert [(shape.source, shape.label, shape.fields) for shape in shapes] == [
            ("drawing", label, {"day": 3}) for label in ("bracket", "kite")
        ]
        index.add([shape.polygon for shape in shapes], pixel_size=0.5)
        stored_vectors, recomputed_vectors = np.split(index.vectors()[1], 2)
    np.testing.assert_allclose(recomputed_vectors, stored_vectors, atol=0.003)


@pytest.mark.parametrize("missing_bytes", [100, 4096, 5000])
def test_open_with_truncated_file_raises(tmp_path, generate_blobs, missing_bytes):
    with ShapeIndex(tmp_path) as index:
        index.add(generate_blobs(50))
    path = tmp_path / "shapes.sqlite"
    os.truncate(path, path.stat().st_size - missing_bytes)
    with pytest.raises(ShapeIndexError, match=r"truncated|malformed"):
        ShapeIndex(tmp_path)


def test_reader_without_write_access_sees_later_writes_to_format_1_index(generate_blobs):
    # The parent directories of `tmp_path` are closed to other users.
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        script = Path(__file__).with_name("format_1_invariant.sql").read_text()
        with closing(sqlite3.connect(directory / "shapes.sqlite")) as connection:
            connection.executescript(f"{script} PRAGMA journal_mode = WAL")
        command = [sys.executable, "-c", READER_SCRIPT, name]
        with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as reader:
            for expected_count in (2, 302, 602):
                directory.chmod(0o555)
                print(file=reader.stdin, flush=True)
                assert reader.stdout.readline().split() == [str(expected_count)] * 2
                directory.chmod(0o755)
                with ShapeIndex(directory) as index:
                    index.add(generate_blobs(300), pixel_size=0.5)


def test_index_opens_after_kill_inside_its_first_write(tmp_path, square):
    # With its default action, SIGXFSZ kills the process in the middle of the first page.
    script = (
        "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
        f"resource.setrlimit(resource.RLIMIT_CORE, (0, 0)){WRITER_SCRIPT}"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path, "a", "1", "1000"], check=False)
    assert (tmp_path / "shapes.sqlite").stat().st_size == 1000
    with ShapeIndex(tmp_path) as index:
        assert index.add([square]) == [1]
