"""A shard as a unit of work: it is listed and resumed without being opened, and can be sent to a Ray worker."""

from collections.abc import Collection, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from dop_rt.data.file_scanner import matches_glob
from dop_rt.data.locations import redact_url
from dop_rt.data.shards.archive import iter_archive_members
from dop_rt.data.shards.archive_index import CLASS_EXTENSION
from dop_rt.data.shards.buffered_source import FailedSource
from dop_rt.data.shards.member import NoImagesError, ShardMember
from dop_rt.data.shards.member_stamp import MemberStamp
from dop_rt.data.shards.storage import StoredFile, translate_read_errors
from dop_rt.errors import ImageError
from dop_rt.utils.cache import compute_cache_key

_BACKGROUND_CHUNK_SIZE = 64


@dataclass(frozen=True)
class Shard:
    """A tar, zip or Parquet file.

    Attributes:
        path: Its path as it was scanned, or its URL without credentials.
        file: The version of it that was listed.
        image_column: For Parquet, the column with the images. The default depends on the schema.
        exclude_patterns: Globs for the archive members to skip.
        is_explicit: Whether the user named it. A shard that was found in a directory need not hold images.
        done_indices: The indices of the images that already have a row.
    """

    path: str
    file: StoredFile
    image_column: str | None = None
    exclude_patterns: Sequence[str] = ()
    is_explicit: bool = True
    done_indices: Collection[int] = ()

    @property
    def is_parquet(self) -> bool:
        return self.path.lower().endswith(".parquet")

    @cached_property
    def absolute_path(self) -> str:
        """Its absolute path with links resolved in its directory, or its URL without credentials."""
        return redact_url(self.file.location)

    @cached_property
    def version(self) -> str:
        """Changes whenever its images or their indices may. Empty if the storage cannot tell."""
        selection = self.image_column if self.is_parquet else sorted(self.exclude_patterns)
        return self.file.version and compute_cache_key(self.file.version, selection)[:16]

    def iter_images(self) -> Iterator[ShardMember | FailedSource]:
        """Yield the images that are not done, and then a `FailedSource` if the shard cannot be listed to its end."""
        images = self._iter_stamped_images()
        return _iter_in_background(images) if self.file.is_remote else images

    def iter_members(self, reads_content: bool = False) -> Iterator[ShardMember]:
        """Yield every image and class member. With `reads_content`, they keep the bytes that the listing downloads.

        Raises:
            ImageError: The shard is unreadable, truncated or corrupt.
        """
        with translate_read_errors():
            if self.is_parquet:
                from dop_rt.data.shards.parquet import iter_parquet_cells  # deferred: it imports pyarrow

                yield from iter_parquet_cells(self.path, self.file, self.image_column)
            else:
                yield from iter_archive_members(self.path, self.file, reads_content)

    def _iter_stamped_images(self) -> Generator[ShardMember | FailedSource, None, None]:
        """Hold each image back until the next one is listed, because the last one's stamp has the image count."""
        previous: ShardMember | None = None
        image_count = 0
        failure = None
        try:
            for member in filter(self._is_selected, self.iter_members(reads_content=True)):
                if previous:
                    yield from self._stamp_image(previous, image_count - 1, 0)
                previous = member
                image_count += 1
            if not previous and not self.exclude_patterns:
                raise NoImagesError("the shard holds no images")
        except ImageError as error:
            if self.is_explicit or not isinstance(error, NoImagesError):
                failure = FailedSource(self.path, str(error), {"shard": self.path})
        if previous:
            yield from self._stamp_image(previous, image_count - 1, 0 if failure else image_count)
        if failure:
            yield failure

    def _stamp_image(self, member: ShardMember, image_index: int, image_count: int) -> Iterator[ShardMember]:
        """Yield `member` with its stamp, unless it is done."""
        if image_index not in self.done_indices:
            member.stamp = self.version and str(MemberStamp(self.version, image_index, image_count))
            yield member

    def _is_selected(self, member: ShardMember) -> bool:
        if self.is_parquet:
            return True
        if member.name.lower().endswith(CLASS_EXTENSION):
            return False
        return not self.exclude_patterns or not is_excluded(self.absolute_path, member.name, self.exclude_patterns)


def is_excluded(root: str, relative_path: str, patterns: Sequence[str]) -> bool:
    """Return whether one of `patterns` matches `relative_path` under `root`, or one of its directories."""
    path = root
    for part in relative_path.split("/"):
        path += "/" + part
        if any(matches_glob(path, pattern) for pattern in patterns):
            return True
    return False


def _iter_in_background[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, while a thread produces the next chunk of them."""

    def take_chunk() -> list[Item]:
        return list(islice(items, _BACKGROUND_CHUNK_SIZE))

    with ThreadPoolExecutor(1, "dop-rt-list") as executor:
        future = executor.submit(take_chunk)
        while chunk := future.result():
            future = executor.submit(take_chunk)
            yield from chunk
