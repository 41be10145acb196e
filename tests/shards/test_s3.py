import os
import random
import shutil
from pathlib import Path

import pytest
import s3fs
from botocore import handlers

from dop_rt.data.input_scanner import iter_images
from dop_rt.data.shards import storage
from dop_rt.results import ResultsReader
from tests.helpers import assert_cli_error, parse_rows
from tests.shards.helpers import SHARD_FORMATS, assert_same_predictions, make_images, write_shard
from tests.shards.s3_server import ACCESS_KEY, HOST, SECRET_KEY, Proxy, run_seaweedfs

pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS is not installed")

IMAGES = make_images(12)


@pytest.fixture(scope="module")
def s3_endpoint(tmp_path_factory):
    with (
        run_seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as port,
        Proxy(port) as proxy,
        pytest.MonkeyPatch.context() as monkeypatch,
    ):
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        variables = {
            "AWS_ENDPOINT_URL": proxy.url,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": HOST,
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        file_system = s3fs.S3FileSystem(
            endpoint_url=f"http://{HOST}:{port}", config_kwargs={"signature_version": "s3v4"}
        )
        file_system.mkdir("bucket")
        yield proxy, file_system
        proxy.shutdown()
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def proxy(s3_endpoint, monkeypatch):
    monkeypatch.setattr(storage, "_BLOCK_BYTES", 2**14)
    proxy, _ = s3_endpoint
    proxy.reset()
    return proxy


@pytest.fixture
def bucket(s3_endpoint, proxy):
    """The server's file system, which bypasses the proxy."""
    _, file_system = s3_endpoint
    return file_system


def upload_shard(bucket, key, members):
    bucket.pipe(f"bucket/{key}", write_shard(os.path.basename(key), members).read_bytes())
    return f"s3://bucket/{key}"


def read_rows():
    return list(ResultsReader(Path("out.jsonl")))


def test_remote_inputs_classify_resume_report_and_sort(classify, run_cli, image_directory, bucket, proxy):
    urls = [upload_shard(bucket, f"set/a.{shard_format}", IMAGES) for shard_format in sorted(SHARD_FORMATS)]
    bucket.pipe({f"bucket/set/loose/{name}": data for name, data in IMAGES.items()} | {"bucket/set/a.txt": b"text"})
    arguments = ["s3://bucket/set/", "--no-early-exit", "--views=3", "--no-store", "-o", "out.jsonl"]
    result = classify(*arguments)
    assert (result.exit_code, "1 skipped (1 .txt)" in result.stderr) == (0, True), result.stderr
    rows = read_rows()
    expected_rows = parse_rows(classify(image_directory, *arguments[1:3], "--format=jsonl").stdout)
    assert_same_predictions(rows, expected_rows * 4)
    assert [row.get("shard") for row in rows[::12]] == [*urls, None]

    proxy.reset()
    assert "48 already done" in classify(*arguments).stderr
    assert not proxy.list_downloads()

    assert "cannot be read" not in run_cli("report", "out.jsonl", "-o", "report.html").stderr
    assert urls[0] in Path("report.html").read_text()
    assert "48 copied" in run_cli("sort", "out.jsonl", "--into", "sorted").stderr
    assert sorted(path.read_bytes() for path in Path("sorted").glob("*/*")) == sorted([*IMAGES.values()] * 4)
    assert "48 already sorted" in run_cli("sort", "out.jsonl", "--into", "sorted").stderr

    upload_shard(bucket, "set/a.tar", make_images(1, 20))
    bucket.rm("bucket/set/a.zip")
    assert "1 new, 24 removed, 24 already done" in classify(*arguments).stderr


def test_stored_tar_is_downloaded_once(classify, bucket, proxy):
    url = upload_shard(bucket, "stored.tar", make_images(30, 100))
    assert classify(url, "--method=ensemble").exit_code == 0
    assert len(proxy.list_downloads()) <= Path("stored.tar").stat().st_size / storage._BLOCK_BYTES + 4
    proxy.reset()
    assert "30 classified" in classify(url, "--method=ensemble", "--label=another").stderr
    assert not proxy.list_downloads()


def test_glob_reads_every_page_of_listing(bucket, proxy, monkeypatch):
    limit_page_size = ("provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=3))
    monkeypatch.setattr(handlers, "BUILTIN_HANDLERS", [*handlers.BUILTIN_HANDLERS, limit_page_size])
    s3fs.S3FileSystem.clear_instance_cache()
    bucket.pipe({f"bucket/paged/{index:04}.json": b"{}" for index in range(10)})
    urls = [upload_shard(bucket, f"paged/{name}.tar", {"a.jpg": b"a"}) for name in ("0000", "9999")]
    assert [source.key for source in iter_images(["s3://bucket/paged/*.tar"])] == [f"{url}/a.jpg" for url in urls]
    assert any("continuation-token" in request for request in proxy.requests)


@pytest.mark.parametrize("shard_format", SHARD_FORMATS)
def test_dropped_connection_is_retried(bucket, proxy, shard_format):
    members = {f"{index}.jpg": random.Random(index).randbytes(9000) for index in range(12)}
    url = upload_shard(bucket, f"dropped.{shard_format}", members)
    dropped_requests = []

    def drop_second_download(request):
        if request.startswith("GET") and len(proxy.list_downloads()) >= 2 and not dropped_requests:
            dropped_requests.append(request)
        return bool(dropped_requests) and request is dropped_requests[0]

    proxy.should_drop = drop_second_download
    assert [source.open().read() for source in iter_images([url])] == list(members.values())
    assert dropped_requests


def test_outage_gives_error_row_and_next_run_completes(classify, bucket, proxy, monkeypatch):
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    for name, first_seed in (("a", 200), ("b", 220)):
        upload_shard(bucket, f"outage/{name}.tar", make_images(12, first_seed))
    proxy.should_drop = lambda request: "a.tar" in request and f"bytes={2 * storage._BLOCK_BYTES}-" in request
    arguments = ["s3://bucket/outage/*.tar", "-o", "out.jsonl"]
    assert classify(*arguments).exit_code == 1
    assert [row["path"] for row in read_rows() if "error" in row] == ["s3://bucket/outage/a.tar"]
    assert 13 < len(read_rows()) < 24
    proxy.reset()
    assert classify(*arguments).exit_code == 0
    assert sorted(row["member"] for row in read_rows()) == [*make_images(12, 200), *make_images(12, 220)]
    assert not any("b.tar" in request for request in proxy.list_downloads())


def test_credentials_reach_no_output(classify, run_cli, bucket, monkeypatch):
    monkeypatch.setattr(storage, "_FAILURE_BACKOFF_SECONDS", 0)
    upload_shard(bucket, "signed.tar", IMAGES)
    bucket.pipe("bucket/signed.png", IMAGES["00.png"])
    urls = [bucket.url(f"bucket/{name}") for name in ("signed.tar", "signed.png", "missing.tar")]
    urls.append(urls[0].partition("?")[0].replace("://", f"://{ACCESS_KEY}:{SECRET_KEY}@").replace("signed", "denied"))
    results = [classify(*urls, "-o", "out.jsonl"), classify(urls[-1]), run_cli("report", "out.jsonl", "-o", "a.html")]
    assert ["error" in row for row in read_rows()] == [False] * 13 + [True] * 2
    assert_cli_error(results[1], 1, "denied.tar: the file cannot be read: 403")
    files = [path.read_text(errors="replace") for path in Path().iterdir() if path.suffix != ".tar"]
    assert len(files) == 3  # the results, the sidecar and the report
    for text in (*files, *(result.output for result in results)):
        assert not any(secret in text for secret in (ACCESS_KEY, SECRET_KEY, "X-Amz-Signature"))


def test_url_without_images_fails_before_model_is_loaded(classify, bucket):
    assert_cli_error(classify("s3://bucket/none-*.tar"), 1, "no file matches")
    assert_cli_error(classify("s3://bucket/none.tar"), 1, "no such file")
    assert_cli_error(classify("unknown://bucket/a.tar"), 1, "unknown")
