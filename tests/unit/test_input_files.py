"""Which files a resume compares."""

import json

import pytest

from rljob.runs import input_changes, input_files
from tests.support import jobs

FILES = {
    "mine.py": "TEMPLATE = open('prompt.txt').read()",
    "prompt.txt": "Solve it.",
    "settings.yaml": "depth: 1",
    "tables/units.csv": "m,1",
    "job.yaml": json.dumps(jobs.manifest({})),
    "README.md": "What this is.",
    "ideas.md": "Try a higher rate.",
    "notes.txt": "It learns.",
    "train.log": "step 1",
    "credentials.json": json.dumps({"password": "hunter2-hunter2"}),
    "data.jsonl": "{}",
    "answers.txt": "for the benchmark",
    "runs/first/attempts/1": "mark",
    "runs/first/origin/manifest.json": "{}",
    "train.out": "step 1",
    "cases/1.out": "42",
    "../levels/one.txt": "#",
    "../levels/one.err": "no exit",
    "../levels/nohup.out": "step 1",
    "../model/chat_template.jinja": "{{ messages }}",
    "../model/tokenizer.json": "{}",
    "../model/README.md": "A model.",
}
COMPARED = {
    "mine.py": "mine.py of spec.code",
    "prompt.txt": "prompt.txt of spec.code",
    "settings.yaml": "settings.yaml of spec.code",
    "tables/units.csv": "tables/units.csv of spec.code",
    "cases/1.out": "cases/1.out of spec.code",
    "../levels/one.err": "../levels/one.err of spec.environments[sums]",
    "../levels/one.txt": "../levels/one.txt of spec.environments[sums]",
    "../model/chat_template.jinja": "chat_template.jinja of spec.model",
    "../model/tokenizer.json": "tokenizer.json of spec.model",
}


@pytest.fixture
def folder(tmp_path):
    for name, text in FILES.items():
        (file := (tmp_path / "code" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return tmp_path / "code"


def listed(folder):
    def environment(name, weight, **config):
        return jobs.environment(name, weight, path="data.jsonl", rewards=[{"function": "mine:score", "config": config}])

    trained = environment("sums", 1, nested=[{"levels": "../levels"}], root="/", word="tables", text="x" * 5000)
    spec = jobs.spec(environments=[trained, environment("bench", 0, answers="answers.txt")])
    return input_files.fingerprint(spec, folder, folder, folder.parent / "model")


@pytest.mark.parametrize("name", FILES)
def test_only_a_file_that_the_run_may_read_is_compared(folder, name):
    before = listed(folder)
    (folder / name).write_text(FILES[name] + "\n")
    expected = [COMPARED[name]] if name in COMPARED else []
    assert list(map(str, input_changes.changed_files(before, listed(folder)))) == [
        f"{file} changed" for file in expected
    ]
    (folder / name).unlink()
    gone = [file for file in input_changes.changed_files(before, listed(folder)) if "runs/" not in file.name]
    assert list(map(str, gone)) == [f"{file} is gone" for file in expected]


def test_a_new_file_is_a_change_only_if_it_is_a_module_or_the_tokenizers(folder):
    before = listed(folder)
    for name in ("results.json", "other.py", "../model/added_tokens.json"):
        (folder / name).write_text("{}")
    assert [file.name for file in input_changes.changed_files(before, listed(folder))] == [
        "added_tokens.json",
        "other.py",
    ]


def test_documents_count_where_the_code_loads_their_kind(folder):
    (folder / "mine.py").write_text("PROMPTS = glob.glob('*.md')")
    assert {"ideas.md", "README.md"} & listed(folder).digests["spec.code"].keys() == {"ideas.md"}


def changed_since(before, folder):
    return [file.name for file in input_changes.changed_files(before, listed(folder))]


def test_a_large_folder_is_compared_by_its_names_and_sizes(folder, monkeypatch):
    monkeypatch.setattr(input_files, "MAX_LISTED_FILES", 3)
    small = listed(folder)
    (folder / "../levels/two.txt").write_text("##")
    large = listed(folder)
    (folder / "../levels/nohup.out").write_text("step 1, step 2")
    assert changed_since(small, folder) == changed_since(large, folder) == []
    (folder / "../levels/one.txt").write_text("###")
    assert (changed_since(small, folder), changed_since(large, folder)) == (["../levels/one.txt"], ["../levels/"])
    monkeypatch.setattr(input_files, "MAX_WALKED_FILES", 3)
    assert input_files.oversized_folders(listed(folder)) == ["../levels/"]


@pytest.mark.parametrize("name", ["../levels/table.bin", "../model/model.safetensors"])
def test_the_middle_of_a_large_file_is_compared_also_in_a_run_that_was_stored_without_it(folder, name):
    with (folder / name).open("wb") as file:
        file.truncate(2 * input_files.MAX_WHOLE_FILE_BYTES)
    now = listed(folder)
    ends_only = {
        part: {key: digest[:16] for key, digest in digests.items() if key != "model.safetensors"}
        for part, digests in now.digests.items()
    }
    stored = now.updated(digests=ends_only)
    assert changed_since(stored, folder) == input_changes.uncompared_files(stored, now) == []
    with (folder / name).open("r+b") as file:
        file.seek(input_files.MAX_WHOLE_FILE_BYTES)
        file.write(b"other")
    assert changed_since(input_changes.merge_fingerprints(stored, now), folder) == [name.removeprefix("../model/")]
