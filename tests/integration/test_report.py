"""`rljob report`, in a real Chromium."""

import dataclasses
import json
import shutil

import PIL.Image
import pytest
from playwright.sync_api import expect

from rljob import images
from rljob.episodes import Episode, LossSum
from rljob.runs.training_recorder import METRIC_BY_PHASE, TrainingRecorder
from rljob.storage import episode_images
from rljob.storage.folder import RunFolder, RunRecord
from rljob_cli.jobs.runs import RunReader, open_folder
from rljob_cli.report import images as report_images
from rljob_cli.report import page as report
from tests.support import browser, folders, jobs, needs, recorders, runs
from tests.support.s3 import BUCKET

MARKUP = '</script><img src="x" onerror="alert(1)"><script>alert(2)</script><!-- &amp; 日本語 \U0001f600'
SPECIAL = [
    folders.episode("maze", MARKUP, 1.0, ["<think>left", MARKUP], prefilled=(7, 0), turn_rewards=(0.25, 0.75)),
    folders.episode("maze", MARKUP, 0.0, ["right\u202e\x1b[2J\ud800"], stop_reason="maxTurns"),
    folders.episode("maze", MARKUP, None, ["up"], stop_reason="fault", error=f"env.py:3 raised {MARKUP}"),
]
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as started:
        yield started


@pytest.fixture
def show(chromium, tmp_path):
    def run(*locations):
        done = runs.rljob("report", *locations, "--output", output := tmp_path / "pages/report.html")
        assert done.returncode == 0, done.stderr
        page, found = browser.open_page(chromium, output)
        problems.append(found)
        return page

    problems = []
    yield run
    assert not any(problems), "the page must raise nothing, and ask for nothing"


def test_a_group_stands_side_by_side_and_what_the_model_wrote_stays_text(show, tmp_path):
    page = show(folders.write(tmp_path / "run", 10, special=[SPECIAL]))
    page.select_option("[name=kind]", "with faults")
    expect(page.locator(".tally").first).to_have_text("Groups: 1.")
    expect(page.locator("article header")).to_have_text(
        ["1stop · 9 tokens", "0maxTurns · 9 tokens", "faultfault · 9 tokens"]
    )
    boxes = [article.bounding_box() for article in page.locator("article").all()]
    assert len({box["y"] for box in boxes}) == 1 and len({box["x"] for box in boxes}) == 3

    expect(page.locator(".prompt pre")).to_have_text(["An example.", "Its answer.", f"Question 0 of {MARKUP}"])
    assert page.locator(".detail mark.trained").all_text_contents()[:2] == ["left", MARKUP]
    assert (
        page.locator(".detail mark.trained").last.text_content().startswith("right\u2039202E\u203a\u2039001B\u203a[2J")
    )
    expect(page.locator(".detail mark.untrained")).to_have_text("up")
    expect(page.locator("article").first).to_contain_text("math 1 · style 0.5")
    expect(page.locator("article").first).to_contain_text("assistant · reward 0.75")
    expect(page.locator("#faults td pre")).to_have_text(f"env.py:3 raised {MARKUP}")
    assert page.locator("img").count() == 0


def test_a_run_without_rewards_leads_with_its_divergence_and_has_no_faults(show, tmp_path):
    recorder = recorders.start_attempt(tmp_path / "run", 1, steps=3)
    group = [dataclasses.replace(folders.episode("sums", "task", 0.0, ["left"]), parts={}, without_reward=True)]
    for step in (1, 2, 3):
        recorder.record_episodes(step, [group])
        recorder.record_step(step, [group], {"teacherKl": 1 / step}, recorders.TIMINGS)
    page = show(tmp_path / "run")
    expect(page.locator("h2").first).to_have_text("Distillation")
    expect(page.locator(".charts.large")).to_contain_text("KL from the teacher")
    expect(page.locator("article header b")).to_have_text("no reward")
    expect(page.locator(".detail mark.trained")).to_have_text("left")
    expect(page.locator(".tally").first).to_have_text("Groups: 3.")
    page.select_option("[name=kind]", "with faults")
    expect(page.locator(".tally").first).not_to_contain_text("Groups: 3")


WIDE, TALL, LOST = (images.Image.from_pil(PIL.Image.new("RGB", size)) for size in ((1536, 100), (20, 30), (5, 5)))


def run_with_images(path):
    """Writes a run whose last step has a group of two episodes, which share their first picture only."""

    def episode(later):
        contents = [images.join_content(["Before", WIDE, "after"]), "left", images.join_content([later])]
        messages = [{"role": ("user", "assistant")[index % 2], "content": contents[index]} for index in range(3)]
        return Episode("maze", "pictures", messages, "terminated", 1, 1.0)

    return folders.write(path, 1, groups=0, special=[[episode(TALL), episode(LOST)]])


def test_images_show_where_the_model_saw_them_and_a_missing_one_is_named(show, tmp_path):
    folder = run_with_images(tmp_path / "run")
    (folder / episode_images.path_of(LOST)).unlink()
    page = show(folder)
    expect(page.locator(".prompt pre")).to_have_text("Beforeafter")
    expect(page.locator(".prompt img")).to_have_js_property("naturalWidth", report_images.MAX_SIDE_PIXELS)
    expect(page.locator("article img")).to_have_js_property("naturalHeight", 30)
    expect(page.locator("article").last).to_contain_text(f"[image, 5 x 5: {episode_images.path_of(LOST)}]")


def test_images_are_named_by_episodes_copied_by_download_and_bounded_in_the_report(tmp_path):
    folder = run_with_images(tmp_path / "run")
    paths = [episode_images.path_of(image) for image in (WIDE, TALL, LOST)]
    assert f"[image, 20 x 30: {paths[1]}]" in runs.rljob("episodes", folder).stdout.replace("\n", "")
    runs.rljob("download", folder, "--episodes", "--output", tmp_path / "copy")
    assert (tmp_path / "copy" / paths[1]).read_bytes() == TALL.data
    run = RunReader.from_folder(open_folder(str(folder)))
    urls = report_images.embed(run, paths, 2**20, 2**20)
    assert list(urls) == paths
    assert list(report_images.embed(run, paths, 2**20, len(urls[paths[0]]))) == paths[:1]
    assert list(report_images.embed(run, paths, len(WIDE.data) + len(TALL.data), 2**20)) == paths[:2]


def test_the_filters_find_what_the_files_hold(show, tmp_path):
    page = show(folder := folders.write(tmp_path / "run", 15, special=[SPECIAL]))
    tally = page.locator(".tally").first
    expect(tally).to_have_text("Groups: 61.")
    page.click("text=More")
    expect(page.locator(".list button")).to_have_count(61)
    for name, value, count in (("environment", "maze", 31), ("stop reason", "maxTurns", 1), ("split", "eval", 0)):
        page.select_option(f"[name='{name}']", value)
        expect(tally).to_have_text(f"Groups: {count}.")
    page.reload()
    page.fill("[name=text]", "OF TASK 7.2")
    expect(page.locator(".detail h3")).to_have_text("Step 7 · sums · task 7.2")
    replies = [episode["messages"][-1]["content"] for episode in runs.lines(folder / "episodes/train-00000007.jsonl")]
    expect(page.locator(".detail mark")).to_have_text(replies[16:24])


def test_curves_are_drawn_for_each_environment_and_read_under_the_pointer(show, tmp_path):
    page = show(folder := folders.write(tmp_path / "run", 10))
    titles = ["all environments", "sums", "maze"]
    expect(page.locator("#reward figcaption")).to_have_text(
        [*(f"Reward in {title}" for title in titles), "pass@1", "pass@8", "The part math", "The part style"]
    )
    maze, metrics = page.locator("#reward figure").nth(2), runs.lines(folder / "metrics.jsonl")
    assert [len(line.get_attribute("points").split()) for line in maze.locator("polyline").all()] == [10, 3]
    maze.locator("svg").hover(position={"x": 5, "y": 50})
    shown = float(maze.locator(".legend b").first.text_content())
    assert shown == pytest.approx(metrics[0]["environments"]["maze"]["reward"], abs=1e-3)
    expect(page.locator("#time td")).to_have_text(["test", "35 s", "29%", "57%", "14%", ""])


def test_several_runs_are_told_apart_with_the_settings_in_which_they_differ(show, tmp_path, s3):
    for name, seed in (("a", 1), ("b", 2)):
        folders.write(tmp_path / "runs" / name, 5, seed=seed)
    recorders.advance(recorders.start_attempt(location := f"s3://{BUCKET}/report/c", 1, steps=5, seed=3))
    page = show(tmp_path / "runs", location)
    expect(page.locator("#settings > .wide td")).to_have_text(["seed", "1", "2", "3"])
    expect(page.locator("#reward figure").first.locator("polyline:not(.held-out)")).to_have_count(3)
    page.select_option("[name=run]", location)
    expect(page.locator(".tally").first).to_have_text("Groups: 1.")


@pytest.mark.parametrize(
    "stored_run", sorted(needs.ROOT.glob("tests/formats/*/run")), ids=lambda path: path.parent.name
)
def test_a_run_of_every_format_is_shown(show, stored_run):
    page = show(stored_run)
    names = {"1": "run", "2": "format-2", "agent-1": "kept", "rules-1": "rules-1"}
    expect(page.locator("h1")).to_have_text(names[stored_run.parent.name])
    expect(page.locator(".detail mark.trained").first).to_be_attached()


@pytest.mark.parametrize(
    "stored_run", sorted(needs.ROOT.glob("tests/formats/*/sweep")), ids=lambda path: path.parent.name
)
def test_a_sweep_of_every_format_is_shown(show, stored_run):
    expect(show(stored_run).locator("body")).to_contain_text("kept-1")


def test_a_run_that_has_only_just_started_is_shown(show, tmp_path):
    recorders.start_attempt(tmp_path / "run", 1)
    (tmp_path / "run/metrics.jsonl").write_text('{"step": 1, "rew')
    expect(show(tmp_path / "run").locator("#episodes p")).to_have_text("There are no episodes yet.")


def test_too_many_episodes_are_thinned_out_and_the_page_says_so(chromium, tmp_path, monkeypatch):
    folder = folders.write(tmp_path / "run", 19)
    monkeypatch.setattr(
        report, "MAX_EPISODE_BYTES", int(4.9 * (folder / "episodes/train-00000019.jsonl").stat().st_size)
    )
    report.write([RunReader.from_folder(open_folder(str(folder)))], tmp_path / "report.html")
    page, _ = browser.open_page(chromium, tmp_path / "report.html")
    expect(page.locator(".tally").first).to_contain_text("18 of the run's episode files are left out")
    assert set(page.locator(".list b").all_text_contents()) == {"step 8", "step 12", "step 16", "step 19"}


def test_what_cannot_be_reported_is_refused_by_name(tmp_path):
    broken = shutil.copytree(good := folders.write(tmp_path / "runs/good", 2), tmp_path / "broken")
    (broken / "metrics.jsonl").write_text(json.dumps({"step": 1}) + "\n[]\n")
    for arguments, phrase in (
        ([tmp_path / "absent"], "There is no run in"),
        ([good / "metrics.jsonl"], "There is no run in"),
        (["pvc://claim/run"], "its job's name"),
        ([broken], "metrics.jsonl: line 2"),
        ([good, "--output", good / "metrics.jsonl"], "is not a report"),
        ([good, "--output", good / "run.json/report.html"], "cannot be written"),
    ):
        done = runs.rljob("report", *arguments, cwd=tmp_path)
        assert (done.returncode, phrase in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr
    assert len(runs.lines(good / "metrics.jsonl")) == 2


def test_a_supervised_run_shows_its_training_and_held_out_loss(show, tmp_path):
    spec = jobs.spec(**jobs.SFT, evaluation={"metric": "loss"})
    folder = RunFolder(tmp_path / "run", "run")
    folder.claim(1)
    recorder = TrainingRecorder(spec, RunRecord(name="sft", spec=spec.to_json(), resolved=jobs.RESOLVED), folder, dict)
    recorder.open()
    recorder.record_evaluation(0, [], {"chats": LossSum(30.0, 10)})
    for step in (1, 2):
        metrics = recorder.record_evaluation(step, [], {"chats": LossSum(20.0 / step, 10)})
        recorder.record_step(step, [], metrics | {"loss": 2.5 / step}, dict.fromkeys(METRIC_BY_PHASE, 1.0))
    page = show(tmp_path / "run")
    expect(page.locator("table").first).to_contain_text("loss 3 → loss 1")
    expect(page.locator("#loss")).to_contain_text("held out")
    assert page.locator("#reward").count() == 0
