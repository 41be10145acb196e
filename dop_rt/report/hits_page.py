"""Renders the hits of `dop-rt search` as one HTML page, with its thumbnails inlined and no script."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import Environment, StrictUndefined

from dop_rt.data.csv_escaping import escape_unprintable
from dop_rt.data.source_lookup import find_source
from dop_rt.data.sources import FileSource, ImageSource
from dop_rt.report.image_files import make_thumbnail
from dop_rt.utils.cpu import get_cpu_count

if TYPE_CHECKING:
    from dop_rt.runtime.search import SearchHit


def _describe_image(source: ImageSource) -> dict[str, str | None]:
    link = Path(os.path.abspath(source.key)).as_uri() if isinstance(source, FileSource) else None
    return {"path": escape_unprintable(str(source.key)), "link": link, "thumbnail": make_thumbnail(source)}


def render_hits_page(
    hits: "Sequence[SearchHit]",
    texts: Sequence[str],
    example_paths: Sequence[str],
    image_count: int,
    backbone_name: str,
) -> str:
    """Return the page for `hits`, which the query of `texts` and `example_paths` found among `image_count` images."""
    sources = [*map(find_source, example_paths), *(hit.source or find_source(str(hit.path)) for hit in hits)]
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        images = list(pool.map(_describe_image, sources))
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(files(__package__).joinpath("web", "hits.html").read_text("utf-8")).render(
        texts=list(map(escape_unprintable, texts)),
        examples=images[: len(example_paths)],
        hits=list(zip(images[len(example_paths) :], (hit.cosine for hit in hits), strict=True)),
        image_count=f"{image_count:,}",
        backbone_name=escape_unprintable(backbone_name),
    )
