"""Which files and columns of a data set are used, and for what."""

import pytest

from rljob_api.errors import Refusal
from tests.support import jobs, needs

EXACT = [{"name": "exact"}]


def numbered(start, count=3):
    return [{"prompt": f"{number}+0?", "answer": number} for number in range(start, start + count)]


def prompts(tasks):
    return [tasks[index].messages[-1]["content"] for index in range(len(tasks))]


def sample(name, **dataset):
    return jobs.environment(path=str(needs.shared(f"inputs/files/{name}")), **dataset)


@pytest.mark.parametrize("path", ["test/set", "test/set/*.jsonl", "./test/set/**/*"])
def test_a_file_named_for_testing_is_not_trained_on(check, path):
    for start, name in enumerate(["trainset", "testset", "devSet"]):
        check.rows(f"test/set/{name}.jsonl", numbered(10 * start))
    splits = check(jobs.environment(path=path)).splits["sums"]
    assert (prompts(splits.train), prompts(splits.held_out)) == (["0+0?", "1+0?", "2+0?"], ["20+0?", "21+0?", "22+0?"])
    assert {use: [name.rpartition("/")[2] for name in names] for use, names in splits.files.items()} == {
        "train": ["trainset.jsonl"],
        "heldOut": ["devSet.jsonl"],
        "ignored": ["testset.jsonl"],
    }


def test_only_a_path_that_names_a_test_file_trains_on_it(check):
    check.rows("set/test-0.jsonl", numbered(0))
    with pytest.raises(Refusal, match=r"named as held-out data, such as set/test-0\.jsonl"):
        check(jobs.environment(path="set"))
    for path in ("set/test-0.jsonl", "set/test-*"):
        assert len(check(jobs.environment(path=path)).splits["sums"].train) == 2


def test_what_save_to_disk_writes(check):
    from datasets import Dataset, DatasetDict

    tables = {"train": Dataset.from_list(numbered(0)), "test": Dataset.from_list(numbered(10, 1))}
    DatasetDict(tables).save_to_disk(check.folder / "saved")
    splits = check(jobs.environment(path="saved")).splits["sums"]
    assert (len(splits.train), prompts(splits.held_out)) == (3, ["10+0?"])


def test_a_benchmark_is_evaluated_whole_unless_it_says_otherwise(check):
    whole = jobs.environment("whole", 0, path=check.rows("a.jsonl", numbered(100, 40)))
    part = whole | {"name": "part", "evaluation": {"episodes": 7, "samples": 4, "sampling": {"topP": 0.7}}}
    plan = check(jobs.environment(), whole, part, evaluation={"episodes": 2, "sampling": {"maxNewTokens": 5}})
    assert [len(splits.held_out) for splits in plan.splits.values()] == [2, 40, 7]
    samplings = [plan.evaluation_sampling(environment) for environment in plan.spec.environments[1:]]
    assert [(sampling.temperature, sampling.top_p, sampling.max_new_tokens) for sampling in samplings] == [
        (0, 1, 5),
        (1, 0.7, 5),
    ]


def test_a_benchmark_takes_every_match_of_a_glob_and_no_training_file_of_a_folder(check):
    for start, name in enumerate(["aime", "math_test", "train"]):
        check.rows(f"set/{name}.jsonl", numbered(10 * start))
    plan = check(
        jobs.environment(), jobs.environment("glob", 0, path="set/*.jsonl"), jobs.environment("folder", 0, path="set")
    )
    assert [len(plan.splits[name].held_out) for name in ("glob", "folder")] == [9, 3]
    assert [scored.reward for scored in check.score(jobs.environment(path="set"), ("20", 0), ("10", 3))] == [1, 1]


def test_a_benchmark_on_the_training_file_leaves_tasks_to_train_on(check):
    path = check.rows("a.jsonl", numbered(0, 20))
    plan = check(jobs.environment(path=path), jobs.environment("bench", 0, path=path), evaluation={"episodes": 3})
    assert (len(plan.splits["sums"].train), len(plan.splits["bench"].held_out)) == (17, 3)


def test_several_samples_at_temperature_0_are_refused_whichever_level_sets_it(check):
    with pytest.raises(Refusal, match="sums is evaluated at temperature 0"):
        check(jobs.environment() | {"evaluation": {"samples": 8}}, evaluation={"sampling": {"temperature": 0}})


@pytest.mark.parametrize(
    ("columns", "dataset", "shown"),
    [
        ({"system": "Be brief."}, {"systemPrompt": "Other"}, "<|system|>Be brief.<|end|><|user|>Q<|end|>"),
        ({"system": "S"}, {"promptTemplate": "{{ system }} {{ prompt }}"}, "<|user|>S Q<|end|>"),
        ({"system": "S", "tools": [{}]}, {"ignoreColumns": ["system", "tools"]}, "<|user|>Q<|end|>"),
        ({"images": [], "tools": "[]", "system": None}, {}, "<|user|>Q<|end|>"),
        ({"choices": ["x", "y"]}, {"rewards": [{"name": "choice"}]}, "<|user|>Q\n\nA. x\nB. y<|end|>"),
        ({"prompt": "A) x B) y", "choices": ["x", "y"]}, {"rewards": [{"name": "choice"}]}, "<|user|>A) x B) y<|end|>"),
    ],
)
def test_a_column_that_is_meant_for_the_model_is_shown(check, columns, dataset, shown):
    check(jobs.environment(path=check.rows("a.jsonl", [{"prompt": "Q", "answer": 1} | columns]), **dataset))
    assert check.samples["sums"].rendered == f"{shown}<|assistant|>"


@pytest.mark.parametrize(
    ("columns", "reward", "phrase"),
    [
        ({"tools": '[{"name": "f"}]'}, "math", "column 'tools', which the model would not see.*ignoreColumns"),
        ({"Image_1": "cat.png"}, "math", "column 'Image_1'"),
        ({"options": ["x", "y"]}, "exact", "column 'options'"),
        ({"context": "Ada has 3."}, "math", "column 'context'.* promptTemplate"),
        ({"answer": {"low": 1, "high": 2}}, "math", "is an object"),
        ({"answer": 2, "choices": [2, 4, 6]}, "choice", r"could be .* Set config\.key to position or text"),
    ],
)
def test_a_row_that_would_be_misread_is_refused_wherever_it_stands(check, columns, reward, phrase):
    rows = [row | {"answer": "A"} for row in numbered(0, 50)]
    rows[37] |= columns
    with pytest.raises(Refusal, match=f"row 38 .*{phrase}"):
        check(jobs.environment(path=check.rows("a.jsonl", rows), rewards=[{"name": reward}]))


def test_a_point_that_may_mark_thousands_is_refused_until_the_config_says(check):
    check.write("a.csv", "prompt;answer\na;18.345\nb;950\n")
    with pytest.raises(Refusal, match=r"row 1: the answer 18\.345 could have a point for thousands.*decimalMark"):
        check(jobs.environment(path="a.csv"))
    for mark, right in ((",", "18345"), (".", "18.345")):
        environment = jobs.environment(path="a.csv", rewards=[{"name": "math", "config": {"decimalMark": mark}}])
        assert [scored.reward for scored in check.score(environment, right, "18")] == [1, 0]
    check.write("a.csv", "prompt;answer\na;18.345\nb;9.5\n")
    assert check.score(jobs.environment(path="a.csv"), "18.345")[0].reward == 1


def test_the_sample_files(check):
    def tasks(name, **dataset):
        return check(sample(name, **dataset)).splits["sums"]

    by_name = tasks("split-by-name")
    assert (prompts(by_name.train)[0], len(by_name.train), len(by_name.held_out)) == ("0 aaaa", 10, 10)
    polish = prompts(tasks("polish-excel.csv").all_tasks)
    assert len(polish) == 2 and "sześć" in polish[0] and "Łukasz" in polish[1]
    for name in ("sheet.xlsx", "dict-of-lists.json", "index.json"):
        assert prompts(tasks(name).all_tasks) == ["Two and two?", "Café price, in €?", "Line one\nline two"]
        assert [scored.reward for scored in check.score(sample(name), ("4", 0), ("12.5", 1), ("7", 2))] == [1, 1, 1]
    assert tasks("msgs.csv", rewards=EXACT).all_tasks[0].messages == [{"role": "user", "content": "hi"}]
    for name in ("msgs.csv", "answers-list.csv"):
        assert check.score(sample(name, rewards=EXACT), "Paris")[0].reward == 1


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("thousands-points.csv", "18.000 could have a point for thousands"),
        ("unquoted-comma.csv", "line 2 has 3 cells, and line 3 has 2.* double quotes"),
        ("unquoted-thousand.csv", "line 2 has 3 cells, and line 3 has 2.* double quotes"),
        (
            "prompt-and-question.jsonl",
            "same text in the column 'prompt', while 'question' differs. Which is the prompt",
        ),
        ("verl-images.parquet", "column 'images', which the model would not see"),
    ],
)
def test_the_sample_files_that_are_refused(check, name, phrase):
    with pytest.raises(Refusal, match=phrase):
        check(sample(name))


def test_a_data_sets_stated_encoding_is_used(check):
    check.write("a.csv", "prompt,answer\nŁ5,1\n".encode("cp1250"))
    assert prompts(check(jobs.environment(path="a.csv", encoding="cp1250")).splits["sums"].all_tasks) == ["Ł5"]


def test_the_first_task_is_tried_even_if_it_is_not_trained_on(check):
    rows = [{"prompt": "a" * 600, "answer": 1}, *numbered(0, 20)]
    check(jobs.environment(path=check.rows("a.jsonl", rows)))
    assert check.samples["sums"].rewards.probes[0].task.id == "a.jsonl, row 1"
