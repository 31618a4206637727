"""What the preflight decides and refuses for a job with images."""

from types import SimpleNamespace

import pytest

from rljob.inference import choice
from rljob.jobs.inputs import fork
from rljob.jobs.language import model_plan, report, towers
from rljob.models.image_processor import ImageProcessor
from rljob_api.errors import Refusal
from rljob_api.spec import ModelSpec
from tests.support import jobs, needs, vision

TEXT_ROWS = [{"prompt": f"Count to {number}.", "answer": "7"} for number in range(9)]


@pytest.fixture
def plan_for(check):
    """Runs the preflight on a tiny model of a family, with pictures of those sizes or else with text."""

    def run(family="Qwen3.5", sizes=((96, 64),) * 9, model=None, **changes):
        folder = check.folder / family
        if not folder.exists():
            vision.save(folder, family)
        pictures = [vision.picture(seed, size) for seed, size in enumerate(sizes)]
        vision.write_verl_parquet(check.folder / "a.parquet", pictures, ["7"] * len(sizes), "What?")
        path = "a.parquet" if sizes else check.rows("a.jsonl", TEXT_ROWS)
        environment = jobs.environment(path=path, rewards=[{"name": "exact"}])
        return check(environment, model={"name": str(folder), "maxLength": 256} | (model or {}), **changes)

    return run


@pytest.fixture(scope="module")
def seeing_folder(tmp_path_factory):
    return vision.save(tmp_path_factory.mktemp("seeing"), "Qwen3.5")


@pytest.fixture
def seeing_plan(seeing_folder):
    return model_plan.read(ModelSpec(name=str(seeing_folder)), seeing_folder, pytest.fail, None, None)


def test_the_tower_is_loaded_only_for_images_and_counts_in_the_estimate(plan_for):
    text = plan_for(sizes=())
    frozen = plan_for()
    trained = plan_for(model={"trainTower": True})
    tower = frozen.model_plan.shape.tower

    assert [plan.model.tower for plan in (text, frozen, trained)] == ["unused", "frozen", "trained"]
    assert plan_for(sizes=(), model={"readsImages": True}).resolved.reads_images
    assert frozen.resolved.parameters == text.resolved.parameters + tower.parameters
    assert frozen.resolved.trained_parameters == text.resolved.trained_parameters
    assert trained.resolved.trained_parameters == frozen.resolved.parameters
    assert (tower.patches_per_token, tower.largest_image_tokens) == (4, 16)
    without, with_frozen, with_trained = (plan.memory_inputs.activation_bytes(4) for plan in (text, frozen, trained))
    assert without < with_frozen < with_trained
    assert "frozen. An image's tokens: 16 at 256x256, 15 at 1920x1080." in report.headline(frozen)
    assert "[image of 96x64 pixels, 6 tokens]" in report.describe(frozen).environments[0]["sample"]["rendered"]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"text": {"id": "frozenlake"}}, False),
        ({"text": {"id": "frozenlake", "config": {"pictures": True}}}, True),
        ({"text": {"class": "mine:Env"}}, True),
        ({"text": {"openenv": {"image": "games:1"}}}, True),
        ({"dataset": {"path": "a.jsonl", "rewards": [{"name": "exact"}], "tools": ["mine:plot"]}}, True),
        ({"agent": {"tasks": {"path": "tasks"}}}, False),
        ({"agent": {"tasks": {"path": "tasks"}, "command": ["my-agent"]}}, True),
    ],
)
def test_the_tower_is_loaded_wherever_an_image_could_come_later(seeing_plan, environment, expected):
    spec = jobs.spec(model={"name": seeing_plan.files.name}, environments=[{"name": "mine"} | environment])
    policy, _ = towers.with_towers_if_needed(spec, seeing_plan, {}, pytest.fail)
    assert policy.files.reads_images == expected


@pytest.mark.parametrize(
    ("model", "changes", "cause"),
    [
        ({"readsImages": False}, {}, None),
        ({}, {"inference": {"engineArgs": {"language_model_only": True}}}, "remove language_model_only"),
        ({"maxLength": 8}, {}, "make images smaller"),
    ],
)
def test_a_job_that_may_never_see_an_image_can_do_without_the_tower(tmp_path, seeing_folder, model, changes, cause):
    environments = [{"name": "mine", "text": {"class": "mine:Env"}}]
    spec = jobs.spec(model={"name": str(seeing_folder)} | model, environments=environments, sampling={}, **changes)
    notices = []
    policy = model_plan.read(spec.model, tmp_path, notices.append, None, None)
    policy, _ = towers.with_towers_if_needed(spec, policy, {}, notices.append)
    assert not (policy.files.reads_images or policy.chat.takes_images)
    assert [cause in notice for notice in notices] == ([True] if cause else [])


def test_images_count_towards_max_length_as_the_processor_is_told_to_size_them(plan_for):
    sizes = [(32, 32)] * 8 + [(128, 128)]
    [short] = set(plan_for(sizes=sizes[:8]).splits["sums"].prompt_tokens)
    room = {"maxLength": short + 8 + 6}
    assert plan_for(sizes=sizes, model=room).splits["sums"].too_long == 1
    smaller = {"processorOverrides": {"size": {"longest_edge": 64 * 64}}}
    assert plan_for(sizes=sizes, model=room | smaller).splits["sums"].too_long == 0


@pytest.mark.parametrize("family", ["Qwen3-VL", "Gemma 3", "Gemma 4", "SmolVLM", "Llama 4"])
def test_the_quick_count_of_an_images_tokens_is_the_processors(tmp_path, family):
    folder = vision.save(tmp_path, family)
    counting, processing = ImageProcessor(folder, False), ImageProcessor(folder, False)
    for size in [(3, 3), (1, 1), (33, 200), (640, 480), (2000, 11)]:
        assert counting.count_tokens(size) == len(processing.layout(size).ids), size


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"processorOverrides": {"max_pixel": 9}}}, "has no max_pixel. Did you mean max_pixels?"),
        ({"model": {"processorOverrides": {"size": "large"}}}, "its processor for images does not work"),
        ({"family": "Gemma 3", "model": {"processorOverrides": {"do_pan_and_scan": True}}}, "ignores a saved"),
        ({"model": {"readsImages": False}}, "Set spec.model.readsImages to true"),
        ({"family": "Gemma 4", "sizes": (), "model": {"readsImages": True, "maxLength": 80}}, "make images smaller"),
        ({"family": "Llama 4", "algorithm": {"name": "ppo"}}, "needs a critic, which cannot be built"),
        ({"inference": {"engineArgs": {"mm_processor_kwargs": {}}}}, "remove mm_processor_kwargs"),
    ],
)
def test_settings_that_cannot_work_with_images_are_refused(plan_for, changes, message):
    with pytest.raises(Refusal, match=message):
        plan_for(**changes)


@pytest.mark.parametrize("field", ["readsImages", "trainTower"])
def test_a_model_that_reads_only_text_is_refused_the_fields_for_images(check, field):
    with pytest.raises(Refusal, match=rf"spec\.model\.{field}: .* reads only text"):
        check(jobs.environment(path=check.rows("a.jsonl", TEXT_ROWS)), model={field: True})


def test_vllm_is_not_chosen_on_a_cpu_for_attention_both_ways_within_an_image(plan_for):
    needs.vllm()
    plan = plan_for("Gemma 3")
    assert (plan.resolved.engine, plan_for("Gemma 3", sizes=()).resolved.engine) == ("transformers", "vllm")
    assert choice.why_not_vllm(True, plan.model_plan.shape) is None


@pytest.mark.parametrize("was_trained", [True, False])
def test_a_fork_must_train_the_tower_if_and_only_if_its_origin_did(was_trained):
    origin = SimpleNamespace(manifest=SimpleNamespace(spec={"model": {"trainTower": was_trained}}))
    fork.require_same_tower(origin, ModelSpec(name="m", trainTower=was_trained))
    with pytest.raises(Refusal, match=r"model\.trainTower"):
        fork.require_same_tower(origin, ModelSpec(name="m", trainTower=not was_trained))
