from hypothesis import given, settings
from hypothesis import strategies as st

from dop_rt.report.grouped_top_k import GroupedTopK


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3)), min_size=30, max_size=150), st.integers(0, 9))
def test_grouped_top_k_matches_selection_without_pruning(scores_and_groups, k):
    top_k = GroupedTopK(k)
    for item, (score, group) in enumerate(scores_and_groups):
        top_k.add(item, score, group)
    remaining = sorted(range(len(scores_and_groups)), key=lambda item: scores_and_groups[item][0])
    expected = []
    while remaining:  # one round takes the first remaining item of every group
        groups = [scores_and_groups[item][1] for item in remaining]
        expected += [item for index, item in enumerate(remaining) if groups.index(groups[index]) == index]
        remaining = [item for item in remaining if item not in expected]
    assert list(top_k) == expected[:k]
