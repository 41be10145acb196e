import io
import os
import random
import shutil
import time
from dataclasses import dataclass, replace

import pytest

from dop_rt import Classifier
from dop_rt.data.sources import FileSource, ImageSource
from tests.helpers import LABELS, make_test_image


@pytest.fixture
def classify(fp32_backbone, image_directory, empty_cache):
    time.sleep(0.06)  # a file that is newer than the timestamp resolution is always read

    def classify_images(images=image_directory, labels=LABELS, **options):
        return list(Classifier(labels, fp32_backbone, **{"early_exit": False} | options).classify_many(images))

    return classify_images


def test_stored_files_are_not_opened(classify, encoded_view_counts, monkeypatch):
    expected = classify(store=False)
    assert classify() == expected
    encoded_view_counts.clear()
    monkeypatch.setattr(FileSource, "open", None)
    assert classify() == expected
    assert {prediction.label for prediction in classify(labels=["cat", "car"])} <= {"cat", "car"}
    assert not encoded_view_counts


@dataclass
class ArchiveMember(ImageSource):
    key: str
    data: bytes

    def open(self):
        return io.BytesIO(self.data)

    def get_size(self):
        return len(self.data)

    def compute_change_stamp(self):
        return self.key.encode()


def test_source_without_local_path_is_classified_and_stored(classify, encoded_view_counts, image_directory):
    paths = sorted(image_directory.iterdir())
    members = [ArchiveMember(f"shard.tar/{path.name}", path.read_bytes()) for path in paths]
    expected = [replace(row, path=member.key) for row, member in zip(classify(store=False), members, strict=True)]
    assert classify(members) == expected
    encoded_view_counts.clear()
    assert classify([ArchiveMember(member.key, None) for member in members]) == expected
    assert not encoded_view_counts


def test_copied_file_is_cached_and_modified_file_is_encoded(classify, encoded_view_counts, image_directory, tmp_path):
    classify(method="ensemble")
    copy, status = shutil.copytree(image_directory, tmp_path / "copy"), (image_directory / "03.png").stat()
    encoded_view_counts.clear()
    before = classify(copy, method="ensemble")
    assert not encoded_view_counts
    make_test_image(99).save(copy / "03.png")
    os.utime(copy / "03.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    after = classify(copy, method="ensemble")
    assert encoded_view_counts == [1]
    assert [old == new for old, new in zip(before, after, strict=True)] == [index != 3 for index in range(12)]
    assert after[3].score == pytest.approx(classify([make_test_image(99)], method="ensemble")[0].score)


@pytest.mark.parametrize("options", [{"seed": 1}, {"crop_area": 0.9}, {"whole": False}, {"views": 3}])
def test_changed_augmentation_misses_store(classify, image_directory, options):
    make_test_image(0, (200, 60)).save(image_directory / "wide.png")
    classify(vdl=False, tdl=False)
    assert classify(vdl=False, tdl=False, **options) == classify(vdl=False, tdl=False, store=False, **options)


def test_file_modified_between_views_is_an_error(fp32_backbone, classify, image_directory):
    classify(method="ensemble")
    pipeline = Classifier(LABELS, fp32_backbone, early_exit=False).pipeline
    loader = pipeline.embedder.loader
    batch = loader.load_batch([loader.create_request(image_directory / "00.png")])
    make_test_image(50).save(image_directory / "00.png")
    assert "changed" in next(pipeline.run([batch]))[0].error


def test_disabled_store_writes_nothing(classify, empty_cache):
    classify(store=False)
    assert not (empty_cache / "features").exists()


def test_partly_cached_input_keeps_order(classify, image_directory):
    paths = sorted(image_directory.iterdir())
    classify(paths[::2], method="ensemble")
    population = [*paths, *paths[::2] * 20, image_directory / "absent.png", make_test_image(0)]
    images = random.Random(0).choices(population, k=400)
    actual, expected = (classify(images, method="ensemble", store=store) for store in (True, False))
    assert [(row.path, row.error) for row in actual] == [(row.path, row.error) for row in expected]
    assert [row.score for row in actual] == pytest.approx([row.score for row in expected], abs=1e-4)
