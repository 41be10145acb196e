"""In-memory parsing of multipart/form-data bodies, as `curl -F` and browsers send them.

This calls python-multipart directly. Starlette's `request.form()` wraps the same parser, but it runs on the event
loop, spools files over 1 MB to disk, and decodes every part without a filename as text with a Latin-1 fallback,
which loses the exact bytes of an image sent as a plain field and accepts labels that are not UTF-8.
"""

import logging
import math
from io import BytesIO

from python_multipart.multipart import Field, File, FormParser, parse_options_header

from dop_rt.errors import UsageError, format_error

Fields = list[tuple[str, str]]  # (name, value) pairs; a name may repeat

_IMAGE_FIELD_NAMES = (b"file", b"image", b"inputs")
_MAX_NON_LABEL_PARTS = 16

# Keep python-multipart's warnings about malformed client input out of the server log.
logging.getLogger("python_multipart").addHandler(logging.NullHandler())


def parse_form(body: bytes, content_type: str, max_labels: int) -> tuple[bytes, Fields]:
    """Split a multipart body into its image file and its text fields.

    Args:
        body: The complete request body.
        content_type: The Content-Type header, which contains the boundary.
        max_labels: The server's label limit, which also bounds the number of parts.

    Raises:
        UsageError: If the form is malformed, has too many parts, or does not contain exactly one file.
    """
    _, header_options = parse_options_header(content_type)
    boundary = header_options.get(b"boundary")
    if not boundary:
        raise UsageError("the multipart Content-Type header has no boundary; let the HTTP client set that header")
    if body.count(b"--" + boundary) > max_labels + _MAX_NON_LABEL_PARTS:
        raise UsageError(f"the form has too many fields; this server's limit is {max_labels:,} labels (--max-labels)")
    images: list[bytes] = []
    fields: Fields = []

    def on_field(field: Field) -> None:
        if field.field_name in _IMAGE_FIELD_NAMES:
            images.append(field.value or b"")
        else:
            fields.append(((field.field_name or b"").decode(), (field.value or b"").decode()))

    def on_file(file: File) -> None:
        assert isinstance(file.file_object, BytesIO)
        images.append(file.file_object.getvalue())

    try:
        config = {"MAX_MEMORY_FILE_SIZE": math.inf}  # never spool to disk
        parser = FormParser("multipart/form-data", on_field, on_file, boundary=boundary, config=config)
        parser.write(body)
        parser.finalize()
    except ValueError as error:
        raise UsageError(f"cannot parse the form: {format_error(error)}") from None
    if len(images) != 1:
        raise UsageError(
            f"the form contains {len(images)} complete files; send exactly one image, as in curl -F file=@photo.jpg"
        )
    return images[0], fields
