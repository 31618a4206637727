"""Images in a dataset's files, as verl, TRL and `datasets` write them."""

import base64
import io
import json
import subprocess
import sys
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, HTTPServer

import fsspec
import pyarrow
import pyarrow.parquet
import pytest

from rljob import images
from rljob.envs import registry
from rljob.envs.dataset import named_images
from rljob.envs.splitting import LoadContext
from rljob.models.chat import ChatTokenizer
from rljob_api import paths
from rljob_api.errors import Failure, Refusal
from rljob_api.spec import ModelSpec
from rljob_cli import shipment
from tests.support import jobs, needs, vision
from tests.support.s3 import BUCKET

A, B = vision.picture(1), vision.picture(2)
IMAGE_PART = {"type": "image"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision.save(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def chat(model):
    return ChatTokenizer(model, ModelSpec(name=str(model)))


@pytest.fixture
def load(check, chat):
    """A function that reads a path, or rows that it saves beside pictures/a.png and b.png. Returns the splits."""
    check.write("data/pictures/a.png", A.data)
    check.write("data/pictures/b.png", B.data)

    def run(source, limit=400, rules=2, **dataset):
        path = source
        if not isinstance(source, str):
            path = check.rows("data/rows.jsonl", [{"answer": 1} | row for row in source])
        [environment] = registry.create_all(jobs.spec(environments=[jobs.environment(path=path, **dataset)])).values()
        folder = check.folder
        context = LoadContext(chat, limit, 5, folder, lambda path, _: folder / path, check.notices.append, rules)
        return environment.tasks(context, "it")

    return run


def contents(splits, index=0):
    return [message["content"] for message in splits.all_tasks[index].messages]


def content(*pieces):
    return images.join_content(pieces)


def user(*parts):
    return [{"role": "user", "content": [images.text_part(part) if isinstance(part, str) else part for part in parts]}]


def parquet(check, rows, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), check.folder / "data/rows.parquet", **options)
    return "data/rows.parquet"


def test_verls_file_passes_the_preflight_with_its_pictures(check, model):
    file = needs.shared("inputs/files/verl-images.parquet")
    splits = check(jobs.environment(path=str(file)), model={"name": str(model)}).splits["sums"]
    stored = [row["images"][0]["bytes"] for row in pyarrow.parquet.read_table(file).to_pylist()]
    assert contents(splits, 7) == [content(images.Image.from_bytes(stored[7]), "Find x in figure 7.")]
    assert "images" not in splits.unseen_columns and {scored.reward for scored in check.scored()} == {1}


@pytest.mark.parametrize(
    ("row", "dataset", "expected"),
    [
        ({"prompt": "1<image>2<image>", "images": ["pictures/b.png", "pictures/a.png"]}, {}, ["1", B, "2", A]),
        ({"prompt": "<image><image>?", "images": [{"image": "pictures/a.png"}] * 2}, {}, [A, A, "?"]),
        ({"prompt": "?", "image": A.to_data_url()}, {}, [A, "?"]),
        ({"prompt": "?", "image": base64.b64encode(A.data).decode()}, {}, [A, "?"]),
        ({"prompt": "?", "images": '["pictures/a.png", "pictures/b.png"]'}, {}, [A, B, "?"]),
        ({"prompt": user("?", IMAGE_PART), "image": {"bytes": None, "path": "pictures/a.png"}}, {}, ["?", A]),
        ({"prompt": user({"type": "image_url", "image_url": {"url": A.to_data_url()}}, "?")}, {}, [A, "?"]),
        ({"prompt": json.dumps(user(IMAGE_PART | {"path": "pictures/b.png"}, "?"))}, {}, [B, "?"]),
        ({"prompt": "?", "file_name": "pictures/a.png"}, {}, [A, "?"]),
        ({"prompt": "?", "image": "gone.jpg", "decoded_image": B.to_data_url()}, {}, [B, "?"]),
        ({"prompt": "<image 2>/<image 1>", "image_1": "pictures/a.png", "image_2": "pictures/b.png"}, {}, [B, "/", A]),
        ({"prompt": "?", "shot": "pictures/a.png", "image": "gone.png"}, {"imageColumn": "shot"}, [A, "?"]),
        ({"image": "pictures/a.png"}, {"promptTemplate": "What is {{ image }}?"}, ["What is ", A, "?"]),
        ({"image": "python:3.12"}, {"promptTemplate": "What is {{ image }}?"}, ["What is python:3.12?"]),
        ({"prompt": "?", "images": []}, {}, ["?"]),
        ({"prompt": "Write an <image> tag."}, {}, ["Write an <image> tag."]),
        ({"prompt": "?", "image": "gone.png"}, {"ignoreColumns": ["image"]}, ["?"]),
    ],
)
def test_each_form_puts_its_images_where_they_belong(load, row, dataset, expected):
    assert contents(load([row], **dataset)) == [content(*expected)]


def test_images_without_placeholders_go_where_trl_puts_them(load):
    from trl.data_utils import prepare_multimodal_messages

    prompt = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]
    row = {"prompt": prompt, "images": ["pictures/a.png", "pictures/b.png"]}
    expected = [content(message["content"]) for message in prepare_multimodal_messages(prompt, [A, B])]
    assert contents(load([row])) == expected
    with_example = load([row], examples=[{"prompt": "<image>", "reply": "A tag."}])
    assert contents(with_example) == [expected[0], "<image>", "A tag.", *expected[1:]]


@pytest.mark.parametrize("method", ["to_parquet", "save_to_disk"])
def test_what_datasets_saves(load, check, method):
    from datasets import Dataset

    table = Dataset.from_dict({"prompt": [user(IMAGE_PART, "?")], "images": [[A.to_pil()]], "answer": [b"7"]})
    name = "saved.parquet" if method == "to_parquet" else "saved"
    getattr(table, method)(str(check.folder / name))
    task = load(name).all_tasks[0]
    assert [image.to_pil().tobytes() for image in images.images_of(task.messages)] == [A.to_pil().tobytes()]
    assert task.row["answer"] == "7"


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "<image><image>", "image": "pictures/a.png"}, "2 placeholders .* 1 image "),
        ({"prompt": "<image>", "images": ["pictures/a.png", "pictures/b.png"]}, "1 placeholder .* 2 images "),
        ({"prompt": "<image>", "images": None}, "1 placeholder .* 0 images "),
        ({"prompt": user(IMAGE_PART, "?")}, "1 placeholder .* 0 images "),
        ({"image": "pictures/c.png"}, "is not at .*data/pictures/c.png"),
        ({"image": "pictures"}, "is not at"),
        ({"image": "rows.jsonl"}, "is not a PNG"),
        ({"image": A.to_data_url()[:998]}, "is damaged"),
        ({"image": "http://127.0.0.1:9/a.png?token=secret"}, r"as http://127.0.0.1:9/a.png, and web addresses are not"),
        ({"image": "simplecache::http://127.0.0.1:9/a.png"}, "may not name"),
        ({"images": ["pictures/a.png"] * 257}, "more images than the limit of 256"),
        ({"images": 3}, "neither an image nor the path"),
        ({"image_url": "pictures/a.png", "image_path": "pictures/b.png"}, "'image_url' and 'image_path'.*imageColumn"),
        ({"shot": A.to_data_url()}, "'shot', which the model would not see.*imageColumn"),
        (
            {"prompt": [{"role": "system", "content": [{"type": "image", "url": "pictures/a.png"}]}, *user("?")]},
            "system",
        ),
        ({"videos": ["a.mp4"]}, "Video and audio are not supported"),
        ({"prompt": user({"type": "input_audio"}, "?")}, "has audio in the column 'prompt'"),
    ],
)
def test_a_bad_row_is_refused_by_its_number(load, row, words):
    good = {"prompt": "?", "image": "pictures/a.png"}
    with pytest.raises(Refusal, match=f"data/rows.jsonl, row 2 .*{words}"):
        load([good, {"prompt": "?"} | row, good])


def test_a_column_of_paths_with_an_unknown_name_gives_a_notice(load, check):
    load([{"prompt": "?", "shot": "pictures/a.png"}])
    assert any("'shot' names an image" in notice for notice in check.notices)


def test_rows_that_differ_only_in_their_image_are_different_tasks(load, check):
    rows = [{"prompt": "?", "image": f"pictures/{name}.png"} for name in "ab"]
    splits = load(rows)
    assert len(splits.held_out) == 1 and len(set(splits.task_hashes.ravel())) == 4
    check.write("data/pictures/a.png", vision.picture(3).data)
    assert load(rows).digest != splits.digest
    with pytest.raises(Failure, match=r"a\.png has changed"):
        splits.all_tasks[0]


def test_images_count_towards_a_prompts_length(load, chat):
    rows = [{"prompt": "?", "images": ["pictures/a.png"] * count} for count in (1, 2)]
    messages = load(rows).all_tasks[0].messages
    length = len(chat.to_input(chat.render(messages), [A]))
    splits = load(rows, limit=length)
    assert (splits.prompt_tokens[0], splits.too_long) == (length, 1)


def test_a_run_under_the_first_rules_keeps_its_tasks(load):
    assert contents(load([{"prompt": "<image>?", "image": "gone.png"}], rules=1)) == ["<image>?"]


@pytest.mark.parametrize("store", ["memory", pytest.param("s3", marks=pytest.mark.long)])
def test_a_remote_file_names_images_in_its_own_store_only(load, check, store, request):
    if store == "s3":
        request.getfixturevalue("s3")
    root = f"{store}://{BUCKET}/{check.folder.name}"
    filesystem, location = fsspec.url_to_fs(root)
    filesystem.pipe(f"{location}/pictures/a.png", A.data)

    def load_with(image):
        filesystem.pipe(f"{location}/set/rows.jsonl", json.dumps({"prompt": "?", "answer": 1, "image": image}).encode())
        return contents(load(f"{root}/set/rows.jsonl"))

    assert load_with("../pictures/a.png") == load_with(f"{root}/pictures/a.png") == [content(A, "?")]
    local = check.folder / "data/pictures/a.png"
    for image, words in (("b.png", "is not at"), (str(local), "may not name"), (local.as_uri(), "may not name")):
        with pytest.raises(Refusal, match=f"row 1 .*{words}"):
            load_with(image)


@pytest.mark.long
def test_a_large_file_of_images_is_not_held_in_memory(load, check):
    large = vision.picture(0, (300, 300)).data
    rows = [{"prompt": "?", "answer": 1, "image": large + str(number).encode()} for number in range(800)]
    path = parquet(check, rows, write_batch_size=4)
    load([{"prompt": "?", "image": "pictures/a.png"}])  # This loads the processor.
    tracemalloc.start()
    splits = load(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 800 * len(large) / 5
    assert images.images_of(splits.all_tasks[799].messages)[0].data == rows[799]["image"]


def test_rewards_get_the_pictures_as_pil_images(load, check, model):
    check.write(
        "code/mine.py",
        """
        def single(messages, row):
            return messages[0]["content"][0]["image"].width + row["target"].height
        def batch(prompts, completions, images, **kwargs):
            return [prompt[0]["content"][0]["image"].width + shown[0].height for prompt, shown in zip(prompts, images)]
        """,
    )
    row = {"prompt": [{"role": "user", "content": "Which?"}], "images": [{"bytes": A.data}], "answer": "7"}
    path = parquet(check, [row | {"target": vision.picture(3, (8, 1000)).data}])
    environment = jobs.environment(path=path, ignoreColumns=["target"])
    rewards = [{"name": "math"}, {"function": "mine:single"}, {"function": "mine:batch", "batch": True}]
    environment["dataset"]["rewards"] = rewards
    [scored] = check.score(environment, "7", model={"name": str(model)})
    assert list(scored.parts.values()) == [1, 96 + 1000, 96 + 64]


def test_a_judge_at_a_url_is_shown_the_prompts_pictures(load, check, model):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            shown.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][1]["content"])
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": "Score: 5"}}]}).encode())

    shown = []
    path = check.rows("data/rows.jsonl", [{"prompt": "<image>What?", "image": "pictures/a.png"}])
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        config = {"url": f"http://127.0.0.1:{server.server_port}", "model": "any"}
        rewards = [{"name": "judge", "config": config | more} for more in ({}, {"ignoreImages": True})]
        [scored] = check.score(jobs.environment(path=path, rewards=rewards), "A cat.", model={"name": str(model)})
        server.shutdown()
    text, (picture, text_part) = sorted(shown, key=lambda content: isinstance(content, list))
    assert scored.reward == 1 and text == text_part["text"] and "<image>What?" in text
    assert images.Image.from_data_url(picture["image_url"]["url"]).size == A.size


def test_the_images_that_rows_name_are_shipped_and_no_other_file(load, check):
    check.write("notes.txt", "private")
    names = ["../data/pictures/a.png", "../notes.txt"]
    rows = [{"images": names}, {"prompt": user({"type": "image_url", "image_url": {"url": "b.png"}})}]
    check.rows("job/rows.jsonl", rows)
    check.write("job/b.png", B.data)
    archive = io.BytesIO()
    folder = shipment.pack(jobs.spec(environments=[jobs.environment(path="rows.jsonl")]), check.folder / "job", archive)
    archive.seek(0)
    base = paths.unpack(archive, folder, root := check.folder / "cluster")
    shipped = {str(file.relative_to(root)) for file in root.rglob("*") if file.is_file()}
    assert shipped == {"job/rows.jsonl", "job/b.png", "data/pictures/a.png"} and (base / names[0]).is_file()


def test_a_folder_is_searched_only_for_images_outside_it(load, check):
    check.write("data/rows.csv", "question,shot\nWhat?,pictures/a.png\nWho?,../outside.png\n")
    outside = check.write("outside.png", A.data)
    [environment] = jobs.spec(environments=[jobs.environment(path="data", imageColumn="shot")]).environments
    assert named_images.find(environment.dataset, paths.expand(check.folder, "data")) == [outside]


def test_shipping_needs_no_training_library():
    code = "import sys, rljob_cli.shipment; print(*sorted({'numpy', 'fsspec', 'jinja2', 'pyarrow'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
