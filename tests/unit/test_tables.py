"""Data files as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from rljob.envs.dataset import csv_rows, json_rows, splits, tables
from rljob.envs.dataset.read_options import ReadOptions
from rljob_api.errors import Refusal

ROWS = [{"prompt": 'Zoë said "6 × 7";\nwhat, then?', "answer": "1,000"}, {"prompt": "007", "answer": "-7"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(data, name="data", **options):
    data = data.encode() if isinstance(data, str) else data
    return list(tables.read(io.BytesIO(data), name, ["prompt", "answer"], lambda _: None, ReadOptions(**options)))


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
        ("prompt,answer,notes\n3 or, say, 4\nb,2\n", "line 2 has 3 cells, and line 3 has 2"),
        ("prompt,answer\né,1\n".encode() + b"\xe9,2\n", "line 3: this is not UTF-8"),
        (gzip.compress(JSONL.encode())[:-12], "cut short"),
        (parquet()[:-20], "cut short"),
        (b"PK\x03\x04", "cut short"),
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
    assert splits.select_files(names, subset, "folder", "path") == expected


@pytest.mark.parametrize("subset", [None, "mian"])
def test_a_subset_is_never_guessed(subset):
    with pytest.raises(Refusal, match="one of: main, socratic"):
        splits.select_files(HUB, subset, "folder", "path")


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


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [
        *[
            (prompt, "cp1252")
            for prompt in (
                "é",
                "£5",
                "Très bien",
                "A naïve guess",
                "6 ÷ 2",
                "Zoë: 6 × 7",
                "Qual è?",
                "½ cup",
                "5 µm²",
                "“Ja”, €",
            )
        ],
        ("Ile wynosi sześć razy siedem?", "cp1250"),
        ("Kolik je šest krát sedm? Příliš", "cp1250"),
        ("Сколько будет два плюс два?", "cp1251"),
        ("二加二等于几请回答这个问题", "gbk"),
        ("a ~{ab~} +ABC- \x1b$B", "ascii"),
        ("Zoë", "utf-32"),
    ],
)
@pytest.mark.parametrize("rows_before", [0, 20_000])
def test_an_encoding_is_detected_however_late_it_shows(prompt, encoding, rows_before):
    rows = [{"prompt": "Two and two?", "answer": "4"}] * rows_before + [{"prompt": prompt, "answer": "1"}]
    assert read(delimited(",", rows).encode(encoding))[-1] == rows[-1]


def test_a_stated_encoding_is_used_and_must_exist():
    assert read("prompt\nŁ5\n".encode("cp1250"), encoding="cp1250") == [{"prompt": "Ł5"}]
    with pytest.raises(Refusal, match="'klingon' is no encoding"):
        read("prompt\na\n", encoding="klingon")
    with pytest.raises(Refusal, match=r"not text in one encoding .* dataset.encoding"):
        read("prompt\né\n".encode("cp1252"), encoding="utf-8")


PANDAS = {
    **{orient: ("to_json", {"orient": orient}) for orient in ("records", "columns", "index", "split")},
    "table": ("to_json", {"orient": "table", "index": False}),
    "csv": ("to_csv", {}),
    "zip": ("to_csv", {"compression": "zip"}),
    "feather": ("to_feather", {}),
    "excel": ("to_excel", {"engine": "openpyxl"}),
}


@pytest.mark.parametrize("form", PANDAS)
def test_what_pandas_writes(form):
    method, options = PANDAS[form]
    getattr(pandas.DataFrame(ROWS), method)(data := io.BytesIO(), **options)
    assert read(data.getvalue()) == ROWS


def test_records_under_data_are_rows_even_beside_a_list_of_columns():
    assert read(json.dumps({"columns": list(ROWS[0]), "data": ROWS})) == ROWS
    with pytest.raises(Refusal, match="differ in length"):
        read(json.dumps({"columns": ["prompt", "answer"], "data": [1]}))


def test_a_table_as_lists_or_by_the_names_of_its_rows():
    table = pandas.DataFrame(ROWS, index=["first", "second"])
    assert (
        read(table.to_json()) == read(table.to_json(orient="index")) == read(json.dumps(table.to_dict("list"))) == ROWS
    )
    one_row = {"messages": [{"role": "user", "content": "a"}], "answer": ["b"]}
    assert read(json.dumps(one_row)) == [one_row]
    with pytest.raises(Refusal, match="prompt has 2, answer has 1"):
        read('{"prompt": ["a", "b"], "answer": [1]}')


@pytest.mark.parametrize(
    "compress", [bz2.compress, lzma.compress, lambda data: pyarrow.compress(data, "zstd", asbytes=True)]
)
def test_compressed_files(compress):
    assert read(compress(JSONL.encode())) == ROWS


def test_a_pickle_and_an_archive_of_several_files_are_refused():
    pandas.DataFrame(ROWS).to_pickle(data := io.BytesIO())
    with pytest.raises(Refusal, match="pickle"):
        read(data.getvalue())
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("train.csv", "")
        archive.writestr("test.csv", "")
    with pytest.raises(Refusal, match="has 2 files"):
        read(data.getvalue())


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


def test_a_workbooks_sheet_is_found_or_named_and_never_guessed():
    tasks = [["Sums; part 1"], [], ["prompt", "answer"], ["a; b", 18000], ["c", 0.00001], ["Total", 18000]]
    rows = [{"prompt": "a; b", "answer": "18000"}, {"prompt": "c", "answer": "0.00001"}]
    assert read(workbook(notes=[["Made in May"]], tasks=tasks)) == rows
    both = workbook(train=tasks, test=[["prompt"], ["d"]])
    assert read(both, sheet="train") == rows
    with pytest.raises(Refusal, match=r"several sheets. Set subset to one of: .*train, test"):
        read(both)


@pytest.mark.parametrize("form", ["jsonl", "csv", "cells", "parquet"])
def test_the_limit_on_a_row_holds(form, monkeypatch):
    for module in (tables, json_rows, csv_rows):
        monkeypatch.setattr(module, "MAX_ROW_SIZE", 2**21 + 1000)

    def saved(size):
        halves = ("a\n" * (size // 4), "b\n" * (size // 4)) if form == "cells" else ("a" * size, "b")
        rows = [{"prompt": "x", "answer": "y"}, dict(zip(("prompt", "answer"), halves, strict=True))]
        pandas.DataFrame(rows).to_parquet(data := io.BytesIO())
        return {"jsonl": "\n".join(map(json.dumps, rows)), "parquet": data.getvalue()}.get(form) or delimited(",", rows)

    assert len(read(saved(2**21))) == 2
    with pytest.raises(Refusal, match="one row is over"):
        read(saved(2**21 + 2**18))


def test_a_wide_table():
    """Comparing each column's name with every other would take minutes here."""
    names = ["prompt", *map("c{}".format, range(200_000))]
    assert list(read(f"{','.join(names)}\n{','.join('1' * len(names))}\n")[0]) == names


@pytest.mark.parametrize(
    ("name", "split"),
    [
        *[(name, "test") for name in ("testset.jsonl", "TestData.csv", "mathTest.json", "aimetest.jsonl", "tests.csv")],
        *[(name, "test") for name in ("testmini.parquet", "held-out.jsonl", "holdout.xlsx", "test_set/a.jsonl.zst")],
        *[(name, "validation") for name in ("devset.jsonl", "valSet.csv", "validation2.json", "evaldata.jsonl")],
        *[(name, "train") for name in ("trainset.jsonl", "TrainingData.csv")],
        *[
            (name, "")
            for name in ("latest.jsonl", "testgen.csv", "devices.csv", "values.csv", "testimony.csv", "retrieval.jsonl")
        ],
    ],
)
def test_what_a_files_name_says(name, split):
    assert splits.select_files([name], None, "folder", "path") == {split: [name]}


@pytest.mark.parametrize(
    ("names", "phrase"),
    [
        (["train_test.jsonl"], "says both train and test"),
        (["train/dev.jsonl"], "says both train and validation"),
        (["train.csv", "train.xlsx"], "has both train.csv and train.xlsx"),
    ],
)
def test_an_ambiguous_folder_is_refused(names, phrase):
    with pytest.raises(Refusal, match=phrase):
        splits.select_files(names, None, "folder", "path")
