"""Write shards with the standard library and pyarrow, and compare their rows with those of loose files."""

import hashlib
import io
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.helpers import assert_same_rows, encode_image, make_test_image

SHARD_FORMATS = ["tar", "zip", "parquet"]
_LOCATION_FIELDS = ("path", "file", "stamp", "shard", "member", "row", "columns")


def make_images(count, first_seed=0):
    """Return PNG files by name. The first twelve are those of the `image_directory` fixture."""
    return {f"{seed:02}.png": encode_image(make_test_image(seed)) for seed in range(first_seed, first_seed + count)}


def write_shard(path, members, **parquet_options):
    """Write `members`, a mapping or a list of names and contents, in the format of the extension of `path`."""
    path, members = Path(path), list(members.items() if isinstance(members, dict) else members)
    if path.suffix == ".tar":
        with tarfile.open(path, "w") as archive:
            for name, data in members:
                header = tarfile.TarInfo(name)
                header.size = len(data)
                archive.addfile(header, io.BytesIO(data))
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for index, (name, data) in enumerate(members):
                archive.writestr(name, data, zipfile.ZIP_DEFLATED if index % 2 else zipfile.ZIP_STORED)
    else:
        cells = [{"bytes": data, "path": name} for name, data in members]
        table = pa.table({"image": cells, "label": [index % 3 for index in range(len(cells))]})
        pq.write_table(table, path, **{"row_group_size": 5} | parquet_options)
    return path


def get_content_id(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()[:24]


def assert_same_predictions(rows, expected_rows):
    """Assert that the rows are equal, apart from where their images are."""
    actual, expected = (
        [{name: value for name, value in row.items() if name not in _LOCATION_FIELDS} for row in some_rows]
        for some_rows in (rows, expected_rows)
    )
    assert_same_rows(actual, expected)
