"""`transfer: direct`: nodes read and write a real S3 server themselves, by signed URLs."""

import dataclasses
import hashlib
import os
import re
import time
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.beds import OLDEST_PYTHON, output_of
from tests.beds.relay import relay
from tests.proxy import HANG_UP
from trainflow.agent.protocol.transfers import Network
from trainflow.artifacts import s3 as signing
from trainflow.artifacts.objects import filesystem
from trainflow.artifacts.probing import check_reading
from trainflow.artifacts.sources import open_source
from trainflow.artifacts.store import multipart
from trainflow.errors import TrainflowError, Unreachable
from trainflow.runs import retrying
from trainflow.runs.steps.stage import Stager
from trainflow.spec.keys.inputs import Dataset
from trainflow.transport.credentials import Connection

MIB = 1 << 20
OBJECTS = {"a.txt": b"alpha", "sub/c é+%20?#&.csv": b"gamma", "empty": b"", "big": os.urandom(20 * MIB)}
SAVES = {
    "command": "mkdir -p {{ output_dir }}/step-1; cd {{ output_dir }}; echo $RANK > note-$RANK.txt\n"
    "head -c 11M /dev/urandom > step-1/shard-$RANK; sha256sum step-1/shard-$RANK; cat {{ data.d }}/a.txt",
    "checkpoints": {"pattern": "step-{step}"},
}


@pytest.fixture
def bucket(lab, s3, monkeypatch):
    monkeypatch.setattr(multipart, "SMALLEST_PART", 5 * MIB)
    lab.credentials.connections["s3"], bucket = s3.connection, s3.bucket()
    lab.cluster({"type": "local", "root": str(lab.folder / "root"), "transfer": "direct"})
    for name, content in OBJECTS.items():
        s3.files.call_s3("put_object", Bucket=bucket[5:], Key=f"set/{name}", Body=content)
    return bucket


def keys_for(bucket):
    data = {"d": {"source": f"{bucket}/set", "connection": "s3"}}
    return {"data": data, "store": {"url": f"{bucket}/store", "connection": "s3"}}


def stage(lab, bucket):
    return Stager(lab.resolve(command="true", **keys_for(bucket)), lab.credentials).data({})["d"]


def contents(staged):
    return {
        str(path.relative_to(staged.path)): path.read_bytes() for path in Path(staged.path).rglob("*") if path.is_file()
    }


def is_signed(request):
    return "X-Amz-Signature" in request.path


def check_stored(lab, record, shards):
    printed = dict(re.findall(r"(\w{64})  step-1/(\S+)", lab.output()))
    assert (record.state, len(printed)) == ("succeeded", shards), record.error
    for sha256, name in printed.items():
        stored = lab.run.store.read(f"{lab.run.checkpoints}/{record.checkpoint.label}/step-1/{name}")
        assert hashlib.sha256(stored).hexdigest() == record.checkpoint.files[name] == sha256


@pytest.mark.parametrize("token", [None, "a/session+token="])
def test_a_url_is_signed_as_botocore_signs_it(s3, token):
    from botocore.auth import S3SigV4QueryAuth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    extra = {**s3.connection.extra, "aws_session_token": token}
    folder = signing.Folder(
        filesystem("s3://", Connection("s3", login="id", password="secret", extra=extra)), "s3://b/p"
    )
    url = folder.sign("PUT", "a b/é~+*.txt", uploadId="x/y=", partNumber="2")

    request = AWSRequest("PUT", url.partition("?")[0], params={"uploadId": "x/y=", "partNumber": "2"})
    auth, query = (
        S3SigV4QueryAuth(Credentials("id", "secret", token), "s3", "us-east-1", 900),
        parse_qs(urlsplit(url).query),
    )
    request.context["timestamp"] = query["X-Amz-Date"][0]
    auth._modify_request_before_signing(request)
    expected = auth.signature(auth.string_to_sign(request, auth.canonical_request(request)), request)
    assert query["X-Amz-Signature"] == [expected]


def test_the_node_fetches_every_object_and_an_unchanged_dataset_costs_one_listing(lab, s3, bucket, s3_proxy):
    first = stage(lab, bucket)

    assert contents(first) == OBJECTS
    assert not [path for method, path, _ in s3_proxy.passed if "/set/" in path and "X-Amz-Signature" not in path]
    s3_proxy.passed.clear()
    assert stage(lab, bucket).path == first.path
    assert [(method, "list-type=2" in path) for method, path, _ in s3_proxy.passed] == [("GET", True)]
    lab.cluster({"type": "local", "root": str(lab.folder / "other")}, name="through-the-worker")
    assert stage(lab, bucket).sha256 == first.sha256
    s3.files.pipe(f"{bucket}/set/a.txt", b"changed")
    lab.default_cluster = "target"
    assert stage(lab, bucket).bytes_sent == 7


@pytest.mark.parametrize("is_spoilt", [False, True])
def test_a_download_that_is_cut_goes_on_where_it_stopped(lab, bucket, s3_proxy, monkeypatch, is_spoilt):
    monkeypatch.setattr(retrying, "STAGING_SECONDS", 0)
    last_range = s3_proxy.faulty(
        lambda request: HANG_UP if f"={16 * MIB}-" in request.headers.get("Range", "") else None
    )
    with last_range, pytest.raises(Unreachable, match="set 'transfer: worker'") as caught:
        stage(lab, bucket)
    assert "Signature" not in str(caught.value)
    if is_spoilt:  # As after a power cut.
        (partial,) = (lab.folder / "root/partial").iterdir()
        os.truncate(partial, 15 * MIB), os.truncate(partial, 16 * MIB)

    again = stage(lab, bucket)

    assert (contents(again), again.bytes_sent // MIB) == (OBJECTS, 20 if is_spoilt else 4)


def test_an_object_that_is_replaced_between_two_ranges_is_refused(lab, s3, bucket, s3_proxy):
    def replace(request):
        if f"={16 * MIB}-" in request.headers.get("Range", ""):
            s3.files.pipe(f"{bucket}/set/big", bytes(20 * MIB))

    with s3_proxy.faulty(replace), pytest.raises(TrainflowError, match="big changed while it was being copied"):
        stage(lab, bucket)


@pytest.mark.soak
def test_urls_are_renewed_when_a_transfer_outlasts_them(lab, s3, bucket, s3_proxy, monkeypatch):
    monkeypatch.setattr(signing, "URL_SECONDS", 4)
    monkeypatch.setattr(retrying, "STAGING_SECONDS", 0)
    s3.files.pipe({f"{bucket}/set/slow-{number}": b"slow" for number in range(128)})

    with s3_proxy.faulty(lambda request: time.sleep(1) if "slow" in request.path else None):
        assert stage(lab, bucket).files == 132


def test_an_upload_that_is_cut_sends_only_the_parts_that_are_lacking(lab, bucket, s3_proxy):
    cuts = iter([HANG_UP] * 5)  # As often as the node tries by itself.
    with s3_proxy.faulty(lambda request: next(cuts, None) if "partNumber=2&" in request.path else None) as hit:
        record = lab.train(**SAVES, **keys_for(bucket))

    check_stored(lab, record, 1)
    puts = [
        (size, "X-Amz-Signature" in path)
        for method, path, size in s3_proxy.passed
        if method == "PUT" and "shard" in path
    ]
    assert (len(hit), sorted(puts)) == (5, [(MIB, True), (5 * MIB, True), (5 * MIB, True)])
    assert not [path for method, path, _ in s3_proxy.passed if method == "GET" and path.endswith("note-0.txt")]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_where_an_etag_proves_nothing_the_node_reads_the_object_back(lab, s3, bucket, s3_proxy, is_damaged):
    def like_kms(request):
        if is_damaged and request.method == "GET" and "step-1" in request.path and is_signed(request):
            s3.files.pipe(urlsplit(request.path).path, b"damaged")

    s3_proxy.etag = lambda request, etag: '"opaque"' if request.method == "PUT" and is_signed(request) else etag
    with s3_proxy.faulty(like_kms):
        record = lab.train(
            command="echo weights > {{ output_dir }}/step-1", checkpoints=SAVES["checkpoints"], **keys_for(bucket)
        )

    assert record.state == ("failed" if is_damaged else "succeeded")
    assert ("reads back differently" in (record.error or "")) == is_damaged


def test_a_stored_checkpoint_goes_from_the_bucket_straight_to_the_node(lab, bucket, s3_proxy):
    check_stored(lab, first := lab.train(**SAVES, **keys_for(bucket)), 1)
    s3_proxy.passed.clear()

    lab.train(command="sha256sum {{ start_from }}/shard-0", start_from="latest", **keys_for(bucket))

    assert first.checkpoint.files["shard-0"] in lab.output()
    assert {"X-Amz-Signature" in path for _, path, _ in s3_proxy.passed if "shard-0" in path} == {True}


@pytest.mark.parametrize("by_file", [True, False])
def test_a_node_trusts_what_the_connection_trusts(lab, s3, bucket, by_file):
    public, private = lab.folder / "public.pem", lab.folder / "private.pem"
    names = ("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1")
    output_of("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names, "-keyout", private, "-out", public)
    both = lab.write("both.pem", private.read_bytes() + public.read_bytes())

    plain = {"request_checksum_calculation": "when_required"}  # The proxy takes no chunked body.
    with s3.behind_proxy(both, verify=by_file and str(public), config_kwargs=plain) as (
        _,
        lab.credentials.connections["s3"],
    ):
        check_stored(lab, lab.train(**SAVES, **keys_for(bucket)), 1)
        source = open_source(Dataset(**keys_for(bucket)["data"]["d"]), lab.credentials)
        with pytest.raises(TrainflowError, match=r"cannot trust 127\.0\.0\.1"):
            check_reading(lab.run.workspace().backend.remotes()[0], dataclasses.replace(source, network=Network()))


@pytest.mark.soak
def test_hosts_with_their_own_disks_each_send_their_own_shards(lab, s3, bucket, slurm_bed):
    lab.cluster(slurm_bed.hosts(transfer="direct", python=str(OLDEST_PYTHON)), slurm_bed.connection)
    with relay(s3.port, slurm_bed.network_of("n1")) as first, relay(s3.port, slurm_bed.network_of("n2")) as second:
        record = lab.train(**SAVES, **keys_for(bucket), resources={"nodes": 2})

    check_stored(lab, record, 2)
    assert [first.bytes // MIB, second.bytes // MIB] == [20 + 11] * 2
    assert record.files.keys() == {"output_dir/note-0.txt", "output_dir/note-1.txt"}


@pytest.mark.soak
def test_a_pod_goes_through_the_proxy_that_its_cluster_names(lab, s3, bucket, shared_namespace):
    """The server also answers a request that is spelt for a proxy."""
    network = f"/proc/{(shared_namespace.bed.state / 'pid').read_text().strip()}/ns/net"
    cluster = shared_namespace.cluster_with_this_machine(transfer="direct", env={"http_proxy": f"10.200.0.1:{s3.port}"})
    lab.cluster(cluster, shared_namespace.connection)
    with relay(s3.port, network, address="10.200.0.1") as proxy:
        check_stored(lab, lab.train(**SAVES, **keys_for(bucket)), 1)

    assert proxy.bytes // MIB == 20 + 11


@pytest.mark.long
@pytest.mark.soak
def test_doctor_and_a_run_name_the_cure_and_no_url_or_key_is_left_anywhere(airflow_lab, s3, bucket, slurm_bed):
    lab = airflow_lab
    root = lab.cluster(slurm_bed.slurm(transfer="direct"), slurm_bed.connection)["root"]
    lab.model(**SAVES, **keys_for(bucket))
    said = lab.cli("doctor", "target", status=1).stdout
    assert len(re.findall(r"problem +(store|data) s3://.* cannot reach .* set 'transfer: worker'", said)) == 2
    with pytest.raises(Unreachable, match="set 'transfer: worker'"):
        lab.stage()

    with relay(s3.port, slurm_bed.network_of("login")):
        said += lab.cli("doctor", "target").stdout
        lab.model(
            **{**SAVES, "command": f"{SAVES['command']}; false"}, **keys_for(bucket)
        )  # Airflow's log is then kept.
        done = lab.cli("run", "model", status=1)

    assert "the nodes can write to it" in said
    assert "step-1 (11" in done.stdout
    kept = [
        path.read_bytes()
        for top in (slurm_bed.path(root), lab.home / "airflow/logs")
        for path in top.rglob("*")
        if path.is_file()
    ]
    kept += [*s3.files.cat(s3.files.find(f"{bucket}/store")).values(), (said + done.stdout + done.stderr).encode()]
    assert not [text for text in kept if re.search(rb"X-Amz-Signature=[0-9a-f]|test-secret-key", text)]


def test_a_person_can_collect_through_the_worker_when_the_nodes_have_lost_the_store(lab, bucket, s3_proxy):
    run = lab.run = lab.stage(**SAVES, **keys_for(bucket))
    lab.drive_training(run)

    with s3_proxy.faulty(lambda request: HANG_UP if is_signed(request) else None):
        lab.cli("collect", "model", "--through-here")

    check_stored(lab, run.read(), 1)
