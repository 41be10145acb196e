import csv
import json
import os
from importlib.resources import files

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from dop_rt import DopError, read_labels
from dop_rt.data.labels import MAX_LABELS, validate_labels
from tests.helpers import SHARED, needs_shared

EXPECTED_NAMES = ["dog", "horse", "guitar, acoustic"]


@pytest.fixture
def parse_labels(tmp_path):
    def write_and_read(text, encoding="utf-8", extension=".txt"):
        path = tmp_path / f"labels{extension}"
        path.write_bytes(text.encode(encoding))
        return {label.name: label.synonyms for label in validate_labels(read_labels(path))}

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        "café\ndog",
        "\ufeffcafé\r\ndog\r\n",
        "café\rdog\r",
        "# pets\n\n  café \t\n\xa0dog\n\n",
        "café\ndog\ncafé\n",
        "0 café\n1 dog\n",
        "1. café\n2. dog\n",
        "0,café\n1,dog\n",
    ],
)
def test_read_labels_ignores_whitespace_comments_numbering_and_duplicates(parse_labels, text):
    assert parse_labels(text) == {"café": ("café",), "dog": ("dog",)}


@pytest.mark.parametrize("encoding", ["utf-16-le", "cp1252"])
def test_read_labels_rejects_non_utf8_encoding(parse_labels, encoding):
    with pytest.raises(DopError, match="not UTF-8"):
        parse_labels("café\ndog\n", encoding)


@pytest.mark.parametrize(
    ("extension", "text"),
    [(".txt", "café\r\ndog"), (".tsv", "id\tname\r\n1\tcafé\r\n2\tdog"), (".json", '["café", "dog"]')],
)
def test_read_labels_reads_utf16_with_byte_order_mark(parse_labels, extension, text):
    assert list(parse_labels(text, "utf-16", extension)) == ["café", "dog"]


def test_read_labels_preserves_names_and_splits_prompt_text_into_words(parse_labels):
    assert parse_labels("alarm_clock\nAnnualCrop\niPod\nC#\n") == {
        "alarm_clock": ("alarm clock",),
        "AnnualCrop": ("Annual Crop",),
        "iPod": ("iPod",),
        "C#": ("C#",),
    }


@pytest.mark.parametrize("text", ["1 star\n2 stars\n3 stars", "7 up\n8 ball", "1\n2"])
def test_read_labels_keeps_numbers_that_are_part_of_labels(parse_labels, text):
    assert list(parse_labels(text)) == text.split("\n")


def test_read_labels_parses_synonyms(parse_labels):
    assert parse_labels("n01440764 tench, Tinca tinca\nsku-7 = sofa | couch\nsku-7 = settee") == {
        "tench": ("tench", "Tinca tinca"),
        "sku-7": ("sofa", "couch", "settee"),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "at least two"), ("\n\ndog\ndog", "line 3: 'dog' is the only label"), ("a\nb = c ||", "line 2: .* blank")],
)
def test_label_errors_include_line_number(parse_labels, text, message):
    with pytest.raises(DopError, match=message):
        parse_labels(text)


def test_validate_labels_rejects_more_than_max_labels():
    with pytest.raises(DopError, match="the limit is 50,000"):
        validate_labels(map(str, range(MAX_LABELS + 1)))


@pytest.mark.parametrize(
    ("extensions", "text"),
    [
        (".csv .txt", 'dog\nhorse\n"guitar, acoustic"\n'),
        (".csv .txt", "Class_Name\ndog\nhorse\nguitar, acoustic\n"),
        (".CSV", 'Our list\n\nLABEL\ndog\n\nhorse\n"guitar, acoustic"\n'),
        (
            ".csv .txt",
            'id,Label,category\r\n7,dog,Pets\r\n,,\r\n,,remark\r\n8,horse,Farm\r\n9,"guitar, acoustic",Music\r\n',
        ),
        (".csv .txt", "Stock;\n;\nsku;name\na-1;dog\na-2;horse\na-3;guitar, acoustic\n"),
        (".tsv .txt", "101\tdog\n102\thorse\n103\tguitar, acoustic\n"),
        (".csv", "Liste;\nNr;Tier\n1;dog\n2;horse\n3;guitar, acoustic\n"),
        (".csv", 'label,description\n0,dog\n1,horse\n2,"guitar, acoustic"\n'),
        (".csv", 'dog,horse,"guitar, acoustic"\n'),
        (".json .txt", '[\n "dog",\n "horse",\n "guitar, acoustic"\n]'),
        (".json .txt", '{"2": "guitar, acoustic", "0": "dog", "1": "horse"}'),
        (".json", '{"horse": 1, "dog": 0, "guitar, acoustic": 2}'),
        (".json", '{"x": [1], "label2id": {}, "id2label": {"0": "dog", "1": "horse", "2": "guitar, acoustic"}}'),
        (
            ".json",
            json.dumps({"images": [], "categories": [{"id": 1, "name": name, "kind": "x"} for name in EXPECTED_NAMES]}),
        ),
        (".yaml .txt", "path: pets\nnc: 3\nnames:\n  0:\xa0dog\n  1: horse\n  2: guitar, acoustic\n"),
        (".yml .txt", "train: a\nnames: [dog, horse, 'guitar, acoustic']\n"),
        (".yaml .txt .md", "# mine\n- dog\n- horse\n- guitar, acoustic\n"),
        (".txt", "{0: 'dog',\n 1: 'horse',\n 2: 'guitar, acoustic'}"),
        (".txt", "Animals:\n• dog\n•\thorse\nMusic:\n  * guitar, acoustic\n"),
        (".txt", '"dog",\n"horse",\n"guitar, acoustic"\n'),
    ],
)
def test_read_labels_returns_same_labels_for_every_format(parse_labels, extensions, text):
    for extension in extensions.split():
        assert parse_labels(text, extension=extension) == {name: (name,) for name in EXPECTED_NAMES}, extension


@pytest.mark.parametrize(
    "text",
    [
        "Paris, France\nRome, Italy",
        "1,000 yen\n5,000 yen",
        "[blank]\n[other]",
        "-5 C\n+5 C",
        "label\ncap",
        "a, b\ntag, c",
    ],
)
def test_read_labels_preserves_lines_that_resemble_another_format(parse_labels, text):
    assert list(parse_labels(text)) == text.split("\n")


@pytest.mark.parametrize(
    ("extension", "text"),
    [
        (".json", '{"no": ["sofa", "couch"], "007": "spy"}'),
        (".yaml", "no: [sofa, couch]\n007: spy"),
        (".yaml", "- no: [sofa, couch]\n- 007 = spy"),
        (".csv", "no = sofa | couch\n007 = spy | spy"),
    ],
)
def test_read_labels_parses_synonyms_in_structured_formats(parse_labels, extension, text):
    assert parse_labels(text, extension=extension) == {"no": ("sofa", "couch"), "007": ("spy",)}


@pytest.mark.parametrize(
    ("extension", "text", "message"),
    [
        (".csv", "101,bike,Office\n102,pen,Home\n", r"column 2 \('bike'\) or column 3"),
        (".txt", "101,bike,Office\n102,pen,Home\n", "may be in column 2"),
        (".csv", "name,category\nbike,Office\npen,Home\n", "may be in column 1"),
        (".csv", "cap\nlabel\nbottle\ncork\n", "line 2: 'label' may be a label"),
        (".csv", "id,label\n1,dog\n2,guitar, acoustic\n", "line 3: there are more cells"),
        (".csv", "id,label\n1,dog\n2,\n3,cat", "line 3: .* blank"),
        (".csv", "label,shelf\n,Pets\n,Farm", "the column 'label' is empty"),
        (".json", '["dog", "cat",]', "not valid JSON"),
        (".json", '["dog", null]', "item 2: a label must be a string"),
        (".json", '{"names": ["a", "b"], "classes": ["c", "d"]}', "under names or classes"),
        (".yaml", "nc: 2\nanimals: [a, b]", "key 'nc'"),
        (".yaml", "dog\ncat", "no list or mapping"),
        (".yaml", "names: [a\nb: c: d", "line 2: invalid YAML"),
        (".txt", "a = sofa\nb = Sofa", "line 2: 'b' has the same prompt text as 'a'"),
        pytest.param(".txt", "a\n" + "b" * 40_000, "line 2: .* limit is 500", id="long"),
    ],
)
def test_read_labels_rejects_ambiguous_or_malformed_file(parse_labels, extension, text, message):
    with pytest.raises(DopError, match=message):
        parse_labels(text, extension=extension)


@pytest.mark.parametrize(
    ("extensions", "text", "expected"),
    [
        (".csv .txt", "path\nroad\nriver", "path|road|river"),
        (".csv .txt", "number\nletter", "number|letter"),
        (".csv .txt", "forest\nlake\n\npath\nroad\nriver", "forest|lake|path|road|river"),
        (".csv .txt", "forest,1\nlake,2\n\npath,3\nroad,4", "forest|lake|path|road"),
        (".csv", "path,1\nroad,2\nriver,3", "path|road|river"),
        (".csv", "tag,1\ncollar,2\nleash,3", "tag|collar|leash"),
        (".csv", "path,species\nimages/a.jpg,dog\nimages/b.jpg,cat", "dog|cat"),
        (".csv", "tag,count\ndog,7\ncat,9", "dog|cat"),
        (".csv", "Our animals\n\n7,dog\n9,cat", "dog|cat"),
        (".csv .txt", "# stationery\n#1 pencil\n## more\n#\n#---\npen", "#1 pencil|pen"),
        (".csv .txt", '"#sunset"\n"#beach"', "#sunset|#beach"),
        (".csv .txt", '"1 bedroom flat"\n"2 storey house"', "1 bedroom flat|2 storey house"),
        (".csv", "label\n1 bedroom flat\n2 storey house", "1 bedroom flat|2 storey house"),
        (".yaml .txt", "- 1 bedroom flat\n- 2 storey house", "1 bedroom flat|2 storey house"),
        (".json", '["0 people", "1 person"]', "0 people|1 person"),
        (".txt", "1,000 yen\n2,500 dollars", "1,000 yen|2,500 dollars"),
        (".csv .txt", "1) 2 storey house\n2) flat", "2 storey house|flat"),
        (".txt", "Our animals\n\n- dog\n- cat", "dog|cat"),
        (".csv .txt", "```text\ndog\ncat\n```\n", "dog|cat"),
        (".txt", "Labels\n- dog\n- cat", "dog|cat"),
        (".yaml .txt", "#pets\nnames: [dog, cat]", "dog|cat"),
    ],
)
def test_read_labels_keeps_text_that_may_be_label(parse_labels, extensions, text, expected):
    for extension in extensions.split():
        assert list(parse_labels(text, extension=extension)) == expected.split("|"), extension


@pytest.mark.parametrize(
    ("extensions", "text", "message"),
    [
        (".csv .txt", "1 bedroom flat\n2 storey house", "line 1: the number in '1 bedroom flat' may be an index"),
        (".csv .txt", "beach\n#sunset\nlake", "line 2: '#sunset' may be a label or a comment"),
        (".csv", "tag\ncollar\nleash", "line 1: 'tag' may be a label or a heading"),
        (".csv", "cap\ncork\n\nlabel\nbottle", "line 4: 'label' may be a label or a heading"),
        (".csv", "path,outdoor\nroad,outdoor\nhall,indoor", r"column 1 \('path'\)"),
        (".csv", "background,n/a\ndog,1\ncat,2", r"column 1 \('background'\)"),
        (".csv", "#N/A,dog\n2,cat\n3,horse", r"column 2 \('dog'\)"),
        (".csv", "dog\nhorse,1\ncat,2", "line 1: 'dog' may be a label or a title"),
        (".txt", "Fire engine\n- Police car\n- Bus", "line 1: 'Fire engine' may be a label or a title"),
        (".txt .rtf .csv", "{\\rtf1\\ansi\n\\f0 dog\\\nhorse}", "is an RTF document; save the labels as plain text"),
        (".txt .json", "\n<!DOCTYPE html>\n<p>dog</p>", "is an HTML page"),
        (".txt", "version https://git-lfs.github.com/spec/v1\nsize 9", "is a Git LFS pointer"),
    ],
)
def test_read_labels_names_line_that_may_not_be_label(parse_labels, extensions, text, message):
    for extension in extensions.split():
        with pytest.raises(DopError, match=message):
            parse_labels(text, extension=extension)


def test_read_labels_logs_skipped_title_and_header(parse_labels, caplog):
    caplog.set_level("INFO", "dop_rt")
    parse_labels("Our list\n\nname\ndog\ncat", extension=".csv")
    assert "skipped as a title or header: 'Our list', 'name'" in caplog.text


@pytest.mark.parametrize(
    ("extension", "prefix", "item", "count", "suffix", "message"),
    [
        (".txt", "", "a\n", 7_000_000, "", "more than 1,000,000 lines"),
        (".txt", "", "dog\n", 100_001, "", "more than 100,000 lines"),
        (".csv", "", "dog\n", 100_001, "", "more than 100,000 lines"),
        (".csv", "", "a,", 1_000_001, "", "more than 1,000,000 cells"),
        (".csv", "id,label" + "," * 2000 + "\n", "1,a\n", 2000, "", "more than 1,000,000 cells"),
        (".txt", "a = ", "b|", 1_000_001, "b", "more than 1,000,000 cells"),
        (".json", "[", '"a",', 100_000, '"a"]', "more than 100,000 entries"),
        (".json", '["a = ', "b|", 1_000_001, 'b"]', "more than 1,000,000 synonyms"),
        (".yaml", "", "- a\n", 100_001, "", "more than 100,000 entries"),
        (".yaml", "- &a " + "a" * 10_000 + "\n", "- *a\n", 300, "", "larger than 2 MB"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_read_labels_rejects_file_over_limit(parse_labels, extension, prefix, item, count, suffix, message):
    with pytest.raises(DopError, match=message):
        parse_labels(prefix + item * count + suffix, extension=extension)


def test_read_labels_applies_size_limit_to_pipe(monkeypatch):
    monkeypatch.setattr("dop_rt.data.label_files._MAX_FILE_MB", 0.001)
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, b"dog\n" * 500)
    os.close(write_descriptor)
    with open(read_descriptor), pytest.raises(DopError, match="larger than"):
        read_labels(f"/dev/fd/{read_descriptor}")


def test_validate_labels_merges_equivalent_labels_with_warning(parse_labels, caplog):
    assert list(parse_labels("horse\nfire_engine\nHorse\nFire  Engine\ncafé\ncafe\u0301")) == [
        "horse",
        "fire_engine",
        "café",
    ]
    assert "'Horse' into 'horse'" in caplog.text
    assert list(parse_labels("apple\nApple = the Apple logo")) == ["apple", "Apple"]


def test_read_labels_parses_imagenet_synset_lists(parse_labels):
    lemmas = files("timm.data").joinpath("_info", "imagenet_synset_to_lemma.txt").read_text().splitlines()
    synset_ids = set(files("timm.data").joinpath("_info", "imagenet_synsets.txt").read_text().split())
    pairs = [line.split("\t") for line in lemmas if line[:9] in synset_ids]
    labels = parse_labels("\n".join(map(" ".join, pairs)))
    assert (len(labels), labels["tench"]) == (998, ("tench", "Tinca tinca"))  # crane and maillot occur twice
    assert parse_labels("\n".join(map("\t".join, pairs)), extension=".tsv") == labels
    assert parse_labels(json.dumps(dict(enumerate(pairs))), extension=".json") == labels
    assert len(parse_labels("\n".join(names for _, names in pairs))) == 999


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.from_regex(r"\A[a-c][a-c,;:\"'-]{0,4}( [a-c])?\Z"), min_size=2, max_size=6, unique=True))
def test_read_labels_round_trips_json_yaml_and_csv_writers(tmp_path_factory, names):
    directory = tmp_path_factory.mktemp("labels")
    (directory / "a.json").write_text(json.dumps(names))
    (directory / "a.yaml").write_text(yaml.safe_dump({"names": dict(enumerate(names))}))
    with open(directory / "a.csv", "w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("id", "name"), *enumerate(names)])
    for path in directory.iterdir():
        assert [label.name for label in read_labels(path)] == names


@needs_shared
def test_read_labels_parses_shared_label_files():
    actual = [[label.name for label in validate_labels(read_labels(path))] for path in SHARED.glob("cases/labels/*")]
    assert actual == [EXPECTED_NAMES] * 9


def test_classify_logs_parsed_labels(run_cli, cli_options, image_directory):
    result = run_cli("classify", image_directory / "00.png", *cli_options, "--label=cat")
    assert "6 labels: 'dog', 'horse', 'fire engine', 'grand piano', 'house' and 1 more" in result.stderr
