"""Which files a resume compares."""

import json

import pytest

from rljob.driver import input_files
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
    "../levels/one.txt": "#",
    "../model/chat_template.jinja": "{{ messages }}",
    "../model/tokenizer.json": "{}",
    "../model/README.md": "A model.",
}
COMPARED = {
    "mine.py": "mine.py of spec.code",
    "prompt.txt": "prompt.txt of spec.code",
    "settings.yaml": "settings.yaml of spec.code",
    "tables/units.csv": "tables/units.csv of spec.code",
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
    return input_files.of(spec, folder, folder, folder.parent / "model")


@pytest.mark.parametrize("name", FILES)
def test_only_a_file_that_the_run_may_read_is_compared(folder, name):
    before = listed(folder)
    (folder / name).write_text(FILES[name] + "\n")
    expected = [COMPARED[name]] if name in COMPARED else []
    assert list(map(str, input_files.changed(before, listed(folder)))) == [f"{file} changed" for file in expected]
    (folder / name).unlink()
    gone = [file for file in input_files.changed(before, listed(folder)) if "runs/" not in file.name]
    assert list(map(str, gone)) == [f"{file} is gone" for file in expected]


def test_a_new_file_is_a_change_only_if_it_is_a_module_or_the_tokenizers(folder):
    before = listed(folder)
    for name in ("results.json", "other.py", "../model/added_tokens.json"):
        (folder / name).write_text("{}")
    assert [file.name for file in input_files.changed(before, listed(folder))] == ["added_tokens.json", "other.py"]


def test_documents_count_where_the_code_loads_their_kind(folder):
    (folder / "mine.py").write_text("PROMPTS = glob.glob('*.md')")
    assert {"ideas.md", "README.md"} & listed(folder).digests["spec.code"].keys() == {"ideas.md"}
