import shutil

import pytest


@pytest.fixture
def bundle_copy(clip_bundle, tmp_path):
    """A copy of the CLIP bundle that a test may modify."""
    return shutil.copytree(clip_bundle, tmp_path / "copy")
