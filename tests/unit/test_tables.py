"""Data files as people save them."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from rljob.envs.datasets import splits, tables
from rljob_api.errors import Refusal

ROWS = [{"prompt": 'Zoë said "6 × 7";\nwhat, then?', "answer": "1,000"}, {"prompt": "007", "answer": "-7"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(data, name="data"):
    data = data.encode() if isinstance(data, str) else data
    return list(tables.read(io.BytesIO(data), name, ["prompt", "answer"], lambda _: None))


def delimited(delimiter, rows=ROWS, **options):
    writer = csv.DictWriter(text := io.StringIO(), ["prompt", "answer"], delimiter=delimiter, **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), data := io.BytesIO())
    return data.getvalue()


TEXTS = {
    "jsonl": JSONL,
    "blank lines and CRLF": "\r\n" + JSONL.replace("}\n", "}  \r\n\r\n").rstrip(),
    "array": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "one after another": "".join(json.dumps(row, indent=1) for row in ROWS),
    "under a key": json.dumps({"version": 1, "data": ROWS}),
    "by columns": json.dumps({column: {str(n): row[column] for n, row in enumerate(ROWS)} for column in ROWS[0]}),
    "csv": delimited(","),
    "tabs": delimited("\t"),
    "all quoted": delimited("|", quoting=csv.QUOTE_ALL),
    "old Mac": delimited(",", lineterminator="\r"),
    "spreadsheet": "sep=;\r\nSums, part 1;;\r\n;;\r\n"
    + delimited(";").replace("\r\n", ";\r\n")
    + ";;\r\nTotal;993;\r\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("form", TEXTS)
def test_every_form_and_encoding_gives_the_same_rows(form, encoding):
    data = TEXTS[form].encode(encoding)
    assert read(data) == read(gzip.compress(data)) == ROWS


def test_parquet():
    assert read(parquet()) == read(gzip.compress(parquet())) == ROWS


def test_tab_separated_text_need_not_be_quoted():
    assert read('prompt\tanswer\n"Yes" or 5" tall?\tno\nb\tc\n') == [
        {"prompt": '"Yes" or 5" tall?', "answer": "no"},
        {"prompt": "b", "answer": "c"},
    ]


def test_a_single_column_keeps_its_commas():
    assert read("prompt\nWell, what; now?\n") == [{"prompt": "Well, what; now?"}]


def test_rows_that_cross_the_read_buffer():
    rows = [{"prompt": "é" * size, "n": 1.5e10, "none": None} for size in (2**20 - 30, 5, 3 * 2**20, 0)]
    assert read(json.dumps(rows, ensure_ascii=False)) == read("\n".join(map(json.dumps, rows))) == rows


CELL = st.text(st.sampled_from('ab é,;|\t"\n{['), min_size=1).map(lambda text: f"x{text}x")


@given(st.lists(st.fixed_dictionaries({"prompt": CELL, "answer": CELL}), max_size=5), st.sampled_from(",;\t|"))
def test_whatever_a_csv_writer_writes_is_read_back(rows, delimiter):
    # Lines that each hold a tab could also be rows with stray quotes, and are refused.
    assume(delimiter != "\t" or not any({"\t", "\n"} <= set(row["prompt"] + row["answer"]) for row in rows))
    assert read(delimited(delimiter, rows)) == rows


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        ('{"prompt": "a"}\n{"prompt": "b\n{"prompt": "c"}\n', "line 2: this is not valid JSON"),
        ('{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}\n', "line 2: this is not valid JSON"),
        ("{'prompt': 'a'}", "line 1: this is not valid JSON"),
        ('[{"prompt": "a"},\n', "cut short"),
        ('["a", "b"]', "must be an object"),
        ("prompt,answer\na,1,000\n", "line 2: 3 cells under a header of 2"),
        ('prompt,answer\na,b\n"c,d\ne,f\n', "line 3: a cell's double quotes"),
        ('prompt\tanswer\n"To be or not\t1\nq2\t2\nq3 5"\t3\n', "line 2: .* could be rows or one cell"),
        ("prompt,prompt\na,b\n", "two columns are named"),
        ("prompt,answer\nЖизнь,1\n".encode("cp1251"), "line 2: this is not UTF-8"),
        ("prompt,answer\né,1\n".encode() + b"\xe9,2\n", "line 3: this is not UTF-8"),
        (gzip.compress(JSONL.encode())[:-12], "cut short"),
        (parquet()[:-20], "cut short"),
        (b"PK\x03\x04", "Excel"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=range(15),
)
def test_a_broken_file_is_refused_with_its_line(data, phrase):
    with pytest.raises(Refusal, match=phrase):
        read(data)


HUB = [
    "README.md",
    "dataset_infos.json",
    "main/test-00000-of-00001.parquet",
    "main/train-00000-of-00001.parquet",
    "socratic/train-0.parquet",
]


@pytest.mark.parametrize(
    ("names", "subset", "expected"),
    [
        (HUB, "main", {"test": [HUB[2]], "train": [HUB[3]]}),
        (
            ["data/train-1.parquet", "data/train-0.parquet", "data/validation-0.parquet"],
            None,
            {"train": ["data/train-0.parquet", "data/train-1.parquet"], "validation": ["data/validation-0.parquet"]},
        ),
        (["train/a.csv", "test/a.csv"], None, {"test": ["test/a.csv"], "train": ["train/a.csv"]}),
        (["contest.jsonl", "interval.jsonl.gz"], None, {"": ["contest.jsonl", "interval.jsonl.gz"]}),
    ],
)
def test_splits_and_subsets_of_a_folder(names, subset, expected):
    assert splits.choose(names, subset, "folder", "path") == expected


@pytest.mark.parametrize("subset", [None, "mian"])
def test_a_subset_is_never_guessed(subset):
    with pytest.raises(Refusal, match="one of: main, socratic"):
        splits.choose(HUB, subset, "folder", "path")


@pytest.mark.parametrize(
    ("data", "count"),
    [
        ("prompt\nFirst\nName a thing, question, or idea\nLast\n", 3),
        ("word,kind\ncat,noun\nprompt,noun\ndog,noun\n", 3),
        ('prompt\tanswer\n"To be or not\t1\nq2\t2\n', 2),
        ("Exported by,me\nprompt,answer\na,1\n", 1),
    ],
)
def test_no_row_is_lost_to_a_false_header_or_a_stray_quote(data, count):
    assert len(read(data)) == count
