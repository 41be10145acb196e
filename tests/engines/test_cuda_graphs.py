"""The constraints of CUDA graphs, checked on the CPU with the `fake_cuda` fixture."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dop_rt import Classifier
from dop_rt.data.preprocess import ViewBatch
from dop_rt.engines.base import ExecutionTarget
from dop_rt.engines.cuda_graphs import get_bucket_size, list_bucket_sizes, wrap_in_cuda_graph
from dop_rt.runtime.backbone import Backbone
from tests.helpers import LABELS, get_scores, make_test_image

TARGET = ExecutionTarget(torch.device("cpu"), "fp32")


def make_graphed_multiplier(factor):
    return wrap_in_cuda_graph(lambda values: [factor * values], TARGET)


def test_get_bucket_size_pads_only_small_batches():
    expected = {1: 1, 2: 2, 3: 4, 9: 16, 16: 16, 17: 32, 40: 48, 250: None, 256: 256}
    assert {batch_size: get_bucket_size(batch_size) for batch_size in expected} == expected


def test_list_bucket_sizes_descends_from_max_batch_size():
    assert list_bucket_sizes(256) == [256, 128, 64, 48, 32, 16, 8, 4, 2, 1]
    assert list_bucket_sizes(20) == [20, 16, 8, 4, 2, 1]


def test_batches_in_one_bucket_share_graph_and_get_output_copies(fake_cuda):
    double = make_graphed_multiplier(2)
    batch_sizes = (3, 4, 3, 1, 100)
    outputs = [double(torch.full((size, 2), float(size)))[0] for size in batch_sizes]
    assert [output.tolist() for output in outputs] == [[[2 * size] * 2] * size for size in batch_sizes]
    assert (fake_cuda.captures, fake_cuda.replays) == (2, 4)


def test_nested_graphed_function_is_captured_in_outer_graph(fake_cuda):
    double = make_graphed_multiplier(2)
    outer = wrap_in_cuda_graph(lambda values: [double(values)[0] + 1], TARGET)
    assert [outer(torch.tensor([value]))[0].item() for value in (1, 5)] == [3, 11]
    assert fake_cuda.captures == 1


@pytest.mark.parametrize("delete_during_capture", [False, True])
def test_deleting_graph_cache_does_not_invalidate_other_caches(fake_cuda, delete_during_capture):
    ones = torch.ones(1)
    references = [make_graphed_multiplier(3)]  # clearing this list finalizes the function's cache
    references[0](ones)

    def multiply_by_two(values):
        if fake_cuda.is_capturing and delete_during_capture:
            references.clear()
        return [2 * values]

    double = wrap_in_cuda_graph(multiply_by_two, TARGET)
    double(ones)
    references.clear()
    assert double(4 * ones)[0].item() == 8
    assert (fake_cuda.workspace_version, fake_cuda.captures) == (2, 3)


def test_oom_during_capture_releases_all_graphs(fp32_backbone, fake_cuda):
    def raise_oom_on_large_capture(values):
        if fake_cuda.is_capturing and len(values) > 4:
            raise torch.OutOfMemoryError
        return [2 * values]

    triple = make_graphed_multiplier(3)
    double = wrap_in_cuda_graph(raise_oom_on_large_capture, TARGET)
    values = torch.arange(16)
    triple(values)
    runner = Backbone(fp32_backbone.spec, fp32_backbone.runtime).runner
    encoders = SimpleNamespace(image=lambda pixels: double(pixels)[0])
    assert runner.embed_views(encoders, ViewBatch([None] * 16, [[1.0]] * 16, values)).equal(2 * values)
    assert triple(values)[0].equal(3 * values)
    assert fake_cuda.captures == 5
    assert gc.isenabled()


def test_label_sets_share_refinement_graph(backbone_and_reference, request):
    eager_backbone, _ = backbone_and_reference
    images = [make_test_image(seed) for seed in range(2)]
    label_sets = [LABELS, [*LABELS[1:], "cat"]]

    def compute_scores(backbone):
        classifiers = [Classifier(labels, backbone, early_exit=False) for labels in label_sets]
        return [
            get_scores(classifier.classify(image), classifier.labels) for classifier in classifiers for image in images
        ]

    expected = compute_scores(eager_backbone)
    fake_cuda = request.getfixturevalue("fake_cuda")
    graphed_backbone = Backbone(eager_backbone.spec, eager_backbone.runtime)
    graphed_backbone.runner.enable_compilation()
    Classifier(LABELS, graphed_backbone, early_exit=False).classify(make_test_image(9))
    initial_capture_count = fake_cuda.captures
    np.testing.assert_allclose(compute_scores(graphed_backbone), expected, atol=2e-3)
    assert 0 < initial_capture_count <= fake_cuda.captures <= initial_capture_count + 1  # longer prompts may add one
