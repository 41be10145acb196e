"""Seeded random histories of sorts and of the user's own changes, checked against the disk after every sort."""

import os
import random
import shutil
from pathlib import Path

import pytest

from dop_rt.data.excluded_directories import SORT_JOURNAL_NAME
from dop_rt.sorting.journal import Journal
from tests.results.fakes import write_files
from tests.sorting.helpers import LABELS, classify_images, hash_text, write_corrections

SOURCE_PATHS = ("p/1.jpg", "p/2.jpg", "p/x/1.jpg", "p/x/2.jpg")
STEP_COUNT = 40


def read_regular_files(*directories):
    """Return the text of each regular file by its real path. No link is followed."""
    paths = (Path(parent, name) for top in directories for parent, _, names in os.walk(top) for name in names)
    return {path.resolve(): path.read_text() for path in paths if not path.is_symlink() and path.name[0] != "."}


def read_applied_corrections():
    path = Path("s", SORT_JOURNAL_NAME)
    journal = Journal(os.path.realpath("s"), path.read_bytes() if path.exists() else b"", None)
    return {(content_id, correction.labels) for content_id, correction in journal.corrections.items()}


class History:
    """The user's actions, and what they lead the user to expect."""

    def __init__(self, seed, run_cli):
        self.random = random.Random(seed)
        self.run_cli = run_cli
        self.source_by_text = {}  # every image that has existed
        self.corrected_labels = {}  # by text
        self.unapplied_corrections = {}
        self.user_files = {}  # the text of each file that the user put in the output directory

    def add_image(self):
        """Put a new image under a name that other images have had, as from the next memory card."""
        path = Path(self.random.choice(SOURCE_PATHS))
        text = f"{'+'.join(self.random.sample(LABELS, self.random.choice([1, 1, 2])))}#{len(self.source_by_text)}"
        for old_path in (path, path.with_suffix(".xmp")):
            old_path.unlink(missing_ok=True)
        write_files(
            {path: text} | ({path.with_suffix(".xmp"): f"sidecar of {text}"} if self.random.random() < 0.4 else {})
        )
        self.source_by_text[text] = path
        classify_images()

    def correct_image(self):
        text = self.random.choice(list(self.source_by_text))
        self.unapplied_corrections[text] = self.random.sample(LABELS, self.random.choice([1, 1, 2]))

    def merge_directories(self):
        """Move the files of one label directory into another, and leave a link."""
        old_directory, new_directory = (Path("s", label) for label in self.random.sample(LABELS, 2))
        if old_directory.is_symlink() or new_directory.is_symlink() or not new_directory.is_dir():
            return
        paths = sorted(old_directory.glob("*"))
        if any(os.path.lexists(new_directory / path.name) for path in paths):
            return
        for path in paths:
            if text := self.user_files.pop(path.parent.resolve() / path.name, None):
                self.user_files[new_directory.resolve() / path.name] = text
            path.rename(new_directory / path.name)
        shutil.rmtree(old_directory, ignore_errors=True)
        old_directory.symlink_to(new_directory.name)

    def link_source_to_sorted_file(self):
        if (path := self._choose_sorted_image()) and not os.path.lexists(
            source := self.source_by_text[path.read_text()]
        ):
            source.symlink_to(path)

    def restore_source(self):
        if (path := self._choose_sorted_image()) and not os.path.lexists(
            source := self.source_by_text[path.read_text()]
        ):
            shutil.copy2(path, source)

    def copy_sorted_file(self):
        if path := self._choose_sorted_image():
            destination = Path("s", self.random.choice(LABELS)).resolve() / path.name
            if not os.path.lexists(destination):
                destination.parent.mkdir(exist_ok=True)
                shutil.copy2(path, destination)
                self.user_files[destination] = path.read_text()

    def sort_images(self):
        options = self.random.choice([[], ["--link"], ["--move"], ["--move"]])
        if self.random.random() < 0.7:
            corrections = self.unapplied_corrections.items()
            rows = [(self.source_by_text[text], label, text) for text, labels in corrections for label in labels]
            options.append(write_corrections(*rows))
        else:
            corrections = {}.items()
        sources_before, texts_before = read_regular_files("p"), set(read_regular_files("p", "s").values())
        applied_before = read_applied_corrections()
        results_text = Path("r.csv").read_text("utf-8")
        result = self.run_cli("sort", "r.csv", "--into=s", *options)
        assert result.exit_code == 0, result.output

        files = read_regular_files("p", "s")
        assert set(files.values()) == texts_before
        assert self.user_files.items() <= files.items()
        assert "--move" in options or read_regular_files("p") == sources_before
        # A correction also reaches a moved image that has no row. The journal shows which ones it reached.
        reached_ids = {content_id for content_id, _ in read_applied_corrections() - applied_before}
        for text in filter(
            lambda text: hash_text(text) in results_text or hash_text(text) in reached_ids, self.source_by_text
        ):
            self.corrected_labels.update(item for item in corrections if item[0] == text)
            for label in self.corrected_labels.get(text) or text.partition("#")[0].split("+"):
                assert text in [path.read_text() for path in Path("s", label).glob("*.jpg") if path.exists()]
        for path, text in read_regular_files("s").items():
            image_path = path.with_suffix(".jpg")
            if path.suffix == ".xmp" and image_path in files and image_path not in self.user_files:
                assert text == f"sidecar of {files[image_path]}"

        assert self.run_cli("sort", "r.csv", "--into=s", *options).exit_code == 0
        assert read_regular_files("p", "s") == files

    def _choose_sorted_image(self):
        paths = sorted(path for path in read_regular_files("s") if path.suffix == ".jpg")
        return self.random.choice(paths) if paths else None


@pytest.mark.parametrize("seed", [*range(15), 110])
def test_no_history_loses_content_user_file_or_correction(run_cli, seed):
    history = History(seed, run_cli)
    weights = {
        history.sort_images: 5,
        history.add_image: 3,
        history.correct_image: 3,
        history.copy_sorted_file: 2,
        history.link_source_to_sorted_file: 2,
        history.merge_directories: 1,
        history.restore_source: 1,
    }
    history.add_image()
    for action in history.random.choices(list(weights), list(weights.values()), k=STEP_COUNT):
        action()
    history.sort_images()
