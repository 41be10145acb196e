import pytest

from dop_rt.data.text_files import read_lines
from dop_rt.errors import UsageError

LINES = ["café,犬 🐕\r\n", "\u0a0d\u2028\x85\n", "\ufeffhorse\r", "guitar"]


@pytest.mark.parametrize(
    ("bom", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
@pytest.mark.parametrize("lines", [LINES, ["a"], []])
def test_read_lines_honours_byte_order_mark(tmp_path, bom, encoding, lines):
    (tmp_path / "file.txt").write_bytes((bom + "".join(lines)).encode(encoding))
    assert list(read_lines(tmp_path / "file.txt")) == lines


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be", "utf-32"])
def test_read_lines_rejects_other_encodings(tmp_path, encoding):
    (tmp_path / "file.txt").write_bytes("dog\ncafé\n".encode(encoding))
    with pytest.raises(UsageError, match=r"file\.txt is not UTF-8 text; save it with the UTF-8 encoding"):
        list(read_lines(tmp_path / "file.txt"))


def test_read_lines_decodes_lazily(tmp_path):
    (tmp_path / "file.txt").write_bytes(b"dog\n" * 100_000 + b"\xe9")
    assert next(read_lines(tmp_path / "file.txt")) == "dog\n"


def test_read_lines_applies_error_handler(tmp_path):
    (tmp_path / "file.txt").write_bytes(b"caf\xe9.jpg\n")
    assert list(read_lines(tmp_path / "file.txt", "surrogateescape")) == ["caf\udce9.jpg\n"]
