"""Tell the built-in columns of a CSV header from the user's, which may have the same names."""

from collections import defaultdict

from dop_rt.results.formats import list_builtin_columns

_REQUIRED_COLUMNS = ("path", "label", "score", "run")


def count_ranks(columns: list[str]) -> int:
    """Return the highest N for which `columns` has both `label_N` and `score_N`, or 1."""
    names = set(columns)
    return max((rank for rank in range(2, len(columns)) if {f"label_{rank}", f"score_{rank}"} <= names), default=1)


def resolve_column_names(header: list[str]) -> list[str]:
    """Return unique column names: built-in ones in lower case, and the user's as written in `header`.

    A name such as `Style` is the user's, unless the case of `path` shows that the whole header was reformatted. Of
    two identical names, the built-in one is beside its usual neighbours, and the other gets trailing spaces.
    """
    folded_names = [cell.strip().strip('"').casefold().replace(" ", "_") for cell in header]
    indices_by_name = defaultdict[str, list[int]](list)
    for index, name in enumerate(folded_names):
        indices_by_name[name].append(index)
    is_exact = [cell.lstrip().strip('"') == name for cell, name in zip(header, folded_names, strict=True)]
    is_reformatted = not any(is_exact[index] for index in indices_by_name["path"])

    all_builtin_names = list_builtin_columns(count_ranks(folded_names), multi_label=True)
    builtin_names = [name for name in all_builtin_names if indices_by_name[name]]
    padded_names = [None, *folded_names, None]
    builtin_name_by_index = {}
    for previous_name, name, next_name in zip(
        [None, *builtin_names], builtin_names, [*builtin_names[1:], None], strict=False
    ):
        neighbour_counts = {
            index: (padded_names[index] == previous_name) + (padded_names[index + 2] == next_name)
            for index in indices_by_name[name]
        }
        index = max(neighbour_counts, key=lambda index: (is_exact[index], neighbour_counts[index]))
        if is_exact[index] or is_reformatted or name in _REQUIRED_COLUMNS:
            builtin_name_by_index[index] = name

    names = []
    used_names = set(builtin_name_by_index.values())
    for index, name in enumerate(header):
        while name in used_names:
            name += " "
        names.append(builtin_name_by_index.get(index, name))
        used_names.add(names[-1])
    return names
