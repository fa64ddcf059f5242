"""Staging: verified, atomic, cached per file, and resumable."""

import contextlib
import functools
import hashlib
import http.server
import io
import os
import shutil
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from trainflow.agent.serve.receiving import Staging
from trainflow.artifacts.sources import open_source
from trainflow.artifacts.upload import upload
from trainflow.errors import TrainflowError
from trainflow.runs.steps.stage import Stager
from trainflow.spec.keys.inputs import Dataset
from trainflow.transport.channel import LocalTransport
from trainflow.transport.credentials import Connection
from trainflow.transport.remote import Remote

FILES = {"a.txt": b"alpha", "sub/b.csv": b"beta!!", "sub/deep/c é.csv": b"gamma gamma", "empty": b""}


def stage(lab, source="data", **keys):
    address = source if "://" in source or source.startswith("/") else f"../../{source}"
    return Stager(lab.resolve(command="true", data={"d": {"source": address, **keys}}), lab.credentials).data({})["d"]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def trees(lab):
    return [path for path in (lab.home / "clusters/local/trees").iterdir() if path.is_dir()]


@pytest.fixture
def data(lab):
    for name, content in FILES.items():
        lab.write(f"data/{name}", content)
    return lab.folder / "data"


def test_only_what_changed_is_sent_and_an_older_version_stays_as_it_was(lab, data):
    first = stage(lab)
    assert (contents(first.path), first.bytes, first.bytes_sent) == (FILES, 22, 22)
    assert (stage(lab).path, stage(lab).bytes_sent) == (first.path, 0)

    (data / "a.txt").write_bytes(b"ALPHA")
    (data / "sub/b.csv").rename(data / "moved.csv")
    second = stage(lab)

    assert (contents(second.path), second.bytes_sent) == (contents(data), 5)
    assert contents(first.path) == FILES


def test_a_fresh_copy_of_the_same_files_sends_nothing(lab, data):
    first = stage(lab)
    shutil.copytree(data, lab.folder / "clone", copy_function=shutil.copyfile)
    assert (stage(lab, "clone").sha256, stage(lab, "clone").bytes_sent) == (first.sha256, 0)


def test_a_fresh_copy_of_many_small_files_and_a_large_one_sends_nothing_and_new_data_is_read_once(lab, data):
    for number in range(200):
        lab.write(f"data/many/{number}", f"file {number}")
    lab.write("data/large", os.urandom(5 << 20))
    source, reads = open_source(Dataset(source=str(data)), lab.credentials), []
    counting = replace(source, read=lambda file: reads.append(file.path) or source.read(file))
    with contextlib.closing(Remote(LocalTransport(), "python3")) as host:
        upload(host, str(lab.home / "clusters/local"), counting, "d")
    shutil.copytree(data, lab.folder / "clone", copy_function=shutil.copyfile)

    assert (reads.count("large"), len(reads) < 250) == (1, True)
    assert stage(lab, "clone").bytes_sent == 0


def test_no_staging_lists_the_cache(lab, data, monkeypatch):
    root, listed = lab.folder / "root", []
    for real in (os.listdir, os.scandir):
        monkeypatch.setattr(os, real.__name__, lambda path, real=real: listed.append(str(path)) or real(path))

    for version in ("1", "2"):  # In this process, as the agent does it.
        with contextlib.closing(Staging(str(root), "source")) as staging:
            if staging.offer([("a", 1, version, sha256 := hashlib.sha256(b"a").hexdigest())]):
                staging.batch([("a", 1, version, sha256)], b"a")
            staging.finish(version, False, None, None)

    assert str(root / "trees") in listed
    assert str(root / "contents") not in listed


def test_a_cached_file_that_was_damaged_or_purged_is_sent_again(lab, data):
    path = Path(stage(lab).path)
    (path / "a.txt").chmod(0o644)
    (path / "a.txt").write_bytes(b"wrong")
    os.utime(path / "a.txt", (1, 1))
    (path / "sub/b.csv").unlink()

    again = stage(lab)

    assert (contents(again.path), again.bytes_sent) == (FILES, 5)


def test_globs_includes_and_single_files_select_what_they_name(lab, data):
    assert set(contents(stage(lab, "data/sub/*.csv").path)) == {"b.csv"}
    assert set(contents(stage(lab, "data/**/*.csv").path)) == {"sub/b.csv", "sub/deep/c é.csv"}
    assert set(contents(stage(lab, include=["*.csv", "!b.csv"]).path)) == {"sub/deep/c é.csv"}
    single = stage(lab, "data/a.txt", sha256=hashlib.sha256(b"alpha").hexdigest())
    assert Path(single.path).read_bytes() == b"alpha"


def test_a_template_lists_a_datasets_files(lab, data):
    sources = {
        "copied": {"source": "../../data", "include": "*.csv"},
        "there": {"source": f"{data}/*.txt", "in_place": True},
    }
    record = lab.train(command="cat {{ data.copied.files }} {{ data.there.files | join(',') }}", data=sources)
    assert (lab.output(rank=0), record.data["there"].path, record.data["there"].bytes_sent) == (
        "beta!!gamma gammaalpha\n",
        str(data),
        0,
    )


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"source": "absent"}, "absent does not exist"),
        ({"source": "data/empty"}, "is empty"),
        ({"include": "*.tfrecord"}, r"no files with content that match \*.tfrecord"),
        ({"sha256": "0" * 64}, "has SHA-256 [0-9a-f]{64}, not 0000"),
        ({"source": "/absent", "in_place": True}, "does not exist on this machine"),
        ({"source": "data/a.txt", "extract": True}, "a.txt is not a whole zip or tar archive"),
    ],
)
def test_a_bad_source_is_named_with_its_line(lab, data, keys, said):
    with pytest.raises(TrainflowError, match=rf"model.yaml:4: data.d: .*{said}"):
        stage(lab, **keys)


def test_an_optional_source_may_be_absent(lab):
    record = lab.train(command='echo "[{{ data.extra }}]"', data={"extra": {"source": "absent", "optional": True}})
    assert (record.state, lab.output(rank=0)) == ("succeeded", "[]\n")


def tar_of(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in members:
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname = tarfile.SYMTYPE, content
            else:
                entry.size = len(content)
            archive.addfile(entry, None if entry.issym() else io.BytesIO(content))
    return buffer.getvalue()


def test_archives_are_unpacked(lab):
    lab.write("set.tar.gz", tar_of(*FILES.items(), ("alias", "a.txt")))
    with zipfile.ZipFile(lab.folder / "set.zip", "w") as archive:
        archive.writestr("sub/z", "zeta")
    assert contents(stage(lab, "set.tar.gz", extract=True).path) == {**FILES, "alias": b"alpha"}
    assert contents(stage(lab, "set.zip", extract=True).path) == {"sub/z": b"zeta"}


@pytest.mark.parametrize(
    "members",
    [
        [("../../out", b"x")],
        [("up", "../.."), ("up/out", b"x")],
        [("a", b"x"), ("peek", "/etc/passwd")],
    ],
)
def test_an_entry_that_escapes_its_folder_is_refused(lab, members):
    lab.write("bad.tgz", tar_of(*members))
    with pytest.raises(TrainflowError, match="escapes its folder"):
        stage(lab, "bad.tgz", extract=True)
    assert (len(trees(lab)), list(lab.home.rglob("out"))) == (1, [])


def test_an_interrupted_copy_goes_on_from_where_it_stopped(lab):
    lab.write("data/big", content := os.urandom(12 << 20))
    lab.write("data/small", b"small")
    source = open_source(Dataset(source=str(lab.folder / "data")), lab.credentials)

    def cut_short(file):
        for index, chunk in enumerate(source.read(file)):
            if index == 8:
                raise KeyboardInterrupt
            yield chunk

    host = Remote(LocalTransport(), "python3")
    with pytest.raises(KeyboardInterrupt):
        upload(host, str(lab.home / "clusters/local"), replace(source, read=cut_short), "d")
    assert trees(lab) == []

    resumed = stage(lab)
    assert (contents(resumed.path), resumed.bytes_sent) == ({"big": content, "small": b"small"}, 4 << 20)


def test_a_file_that_changes_while_it_is_copied_is_an_error(lab, data):
    source = open_source(Dataset(source=str(data)), lab.credentials)
    (data / "a.txt").write_bytes(b"grown meanwhile")
    with pytest.raises(TrainflowError, match=r"a\.txt changed while it was being copied"):
        upload(Remote(LocalTransport(), "python3"), str(lab.folder / "root"), source, "d")


@pytest.mark.parametrize("first_is_cut", [False, True])
def test_each_host_checks_a_large_file_against_the_one_hash_that_is_computed(lab, first_is_cut):
    lab.write("data/big", content := os.urandom(5 << 20))
    real, flaws = open_source(Dataset(source=str(lab.folder / "data")), lab.credentials), []
    source = replace(real, read=lambda file: flaws.pop()() if flaws else real.read(file))

    def to(root):
        with contextlib.closing(Remote(LocalTransport(), "python3")) as host:
            return contents(lab.folder / root / "trees" / upload(host, str(lab.folder / root), source, "d")[0]["tree"])

    flaws += [lambda: 1 / 0] * first_is_cut
    with pytest.raises(ZeroDivisionError) if first_is_cut else contextlib.nullcontext():
        to("first")
    flaws.append(lambda: [bytes(len(content))])
    with pytest.raises(TrainflowError, match="big was damaged on its way"):
        to("second")
    assert to("third") == {"big": content}


def test_two_runs_may_stage_at_once(lab, data):
    lab.write("data/big", os.urandom(16 << 20))
    source = open_source(Dataset(source=str(data)), lab.credentials)
    with ThreadPoolExecutor(4) as pool:
        names = set(
            pool.map(
                lambda _: upload(Remote(LocalTransport(), "python3"), str(lab.home / "clusters/local"), source, "d")[0][
                    "tree"
                ],
                range(4),
            )
        )
    assert [tree.name for tree in trees(lab)] == list(names)
    assert contents(trees(lab)[0]) == contents(data)


@pytest.mark.parametrize("count", [1, 40])
def test_data_that_does_not_fit_is_refused_before_it_is_sent(lab, small_root, count):
    for index in range(count):
        lab.write(f"data/{index}", os.urandom((20 << 20) // count))
    with pytest.raises(TrainflowError, match=r"the disk is full on n3: 20\.0 MiB to send.*trainflow gc"):
        stage(lab)


def test_http_is_fetched_with_the_connections_login_and_cached(lab, data):
    class Guarded(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            return super().do_GET() if self.headers["Authorization"] == "Basic bWU6cHc=" else self.send_error(401)

    lab.credentials.connections["web"] = Connection("web", login="me", password="pw")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Guarded, directory=data)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        base = f"http://127.0.0.1:{server.server_port}"
        assert Path(stage(lab, f"{base}/a.txt", connection="web").path).read_bytes() == b"alpha"
        assert stage(lab, f"{base}/a.txt", connection="web").bytes_sent == 0
        with pytest.raises(TrainflowError, match=r"a\.txt answered 401"):
            stage(lab, f"{base}/a.txt?signature=private")
        with pytest.raises(TrainflowError, match="answered 404"):
            stage(lab, f"{base}/absent", connection="web")
        server.shutdown()


def test_s3_is_staged_and_cached_per_object(lab, s3):
    bucket, lab.credentials.connections["s3"] = s3.bucket(), s3.connection
    objects = {**FILES, "big": os.urandom(6 << 20)}
    for name, content in {**objects, "../set-two/other": b"no"}.items():
        s3.files.pipe(f"{bucket}/{os.path.normpath(f'set/{name}')}", content)

    assert contents(stage(lab, f"{bucket}/set", connection="s3").path) == objects
    assert stage(lab, f"{bucket}/set/", connection="s3").bytes_sent == 0
    s3.files.pipe(f"{bucket}/set/a.txt", b"changed")
    assert stage(lab, f"{bucket}/set", connection="s3").bytes_sent == 7
    assert Path(stage(lab, f"{bucket}/set/a.txt", connection="s3").path).read_bytes() == b"changed"
    assert set(contents(stage(lab, f"{bucket}/set/sub/*.csv", connection="s3").path)) == {"b.csv"}
    with pytest.raises(TrainflowError, match="does not exist"):
        stage(lab, f"{bucket}/absent", connection="s3")
    lab.credentials.connections["s3"] = replace(s3.connection, password="wrong")
    with pytest.raises(TrainflowError, match="access denied"):
        stage(lab, f"{bucket}/set", connection="s3")


def test_an_object_has_the_version_that_release_1_gave_it_and_so_is_not_fetched_again(lab, s3):
    bucket, lab.credentials.connections["s3"] = s3.bucket(), s3.connection
    s3.files.pipe(f"{bucket}/set/a", b"alpha")
    ((key, info),) = s3.files.find(f"{bucket}/set", detail=True).items()
    marks = [key, info["size"], info["ETag"], None, info["LastModified"], None, None]

    (file,) = open_source(Dataset(source=f"{bucket}/set", connection="s3"), lab.credentials).files

    assert file.version == hashlib.sha256(repr(marks).encode()).hexdigest()[:32]
