from dop_rt.config import RuntimeConfig
from dop_rt.runtime.backbone import Backbone
from tests.helpers import make_test_image

IMAGES = [make_test_image(seed) for seed in range(5)]


def load_cpu_backbone(bundle_directory, **runtime_options):
    return Backbone.load(None, bundle_directory, RuntimeConfig(device="cpu", **runtime_options))
