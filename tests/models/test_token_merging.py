import pytest
import torch

from dop_rt.models.token_merging import merge_tokens


def test_merge_tokens_replaces_near_duplicates_with_their_mean():
    torch.manual_seed(0)
    centres = 10 * torch.eye(4)
    assignments = torch.tensor([0, 1, 1, 2, 1, 3, 2, 1])
    tokens = centres[assignments] + 0.1 * torch.randn(8, 4)
    (merged,), ((attention_bias,),) = merge_tokens(tokens[None], 4)
    order = merged.argmax(-1).argsort()
    expected = torch.stack([tokens[assignments == cluster].mean(0) for cluster in range(4)])
    torch.testing.assert_close(merged[order], expected)
    torch.testing.assert_close(attention_bias[order].exp(), torch.tensor([1.0, 4, 2, 1]) ** 0.8)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_merge_tokens_partitions_tokens_into_nonempty_clusters(seed, dtype):
    torch.manual_seed(seed)
    distinct_count = 1 + seed**2
    tokens = torch.randn(3, distinct_count, 16)[:, torch.randint(distinct_count, (40,))]  # has exact duplicates
    tokens[:, :2] *= 300
    merged, attention_bias = merge_tokens(tokens.to(dtype), 5 + 4 * seed)
    cluster_sizes = (attention_bias.float() / 0.8).exp().round()
    assert cluster_sizes.min() >= 1
    assert merged.isfinite().all()
    if dtype == torch.float32:
        assert (cluster_sizes.sum(-1) == 40).all()
        torch.testing.assert_close((cluster_sizes @ merged)[:, 0], tokens.sum(1), atol=1e-2, rtol=1e-4)


@pytest.mark.parametrize("magnitude", [1e-2, 1, 3e4])
def test_merge_tokens_in_fp16_matches_fp32_without_overflow(magnitude):
    torch.manual_seed(0)
    centres = torch.rand(2, 6, 64)
    tokens = (magnitude * (centres[:, torch.arange(48) % 6] + 0.01 * torch.randn(2, 48, 64))).half()
    tokens[:, 0] = 0
    actual, actual_bias = merge_tokens(tokens, 7)
    expected, expected_bias = merge_tokens(tokens.float(), 7)
    assert actual.dtype == actual_bias.dtype == torch.float16
    actual_order, expected_order = (merged.float().sum(-1).argsort()[..., None] for merged in (actual, expected))
    torch.testing.assert_close(
        actual.float().take_along_dim(actual_order, 1),
        expected.take_along_dim(expected_order, 1),
        atol=2e-3 * magnitude,
        rtol=0,
    )
    torch.testing.assert_close(actual_bias.float().sort().values, expected_bias.sort().values, atol=2e-3, rtol=0)
