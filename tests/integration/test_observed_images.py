"""Images in observations, in tools' results and in an agent's calls, up to the request that an engine gets."""

import asyncio
import base64
import http.server
import json
import threading

import numpy as np
import openai
import PIL.Image
import pytest

from rljob import images
from rljob.envs.text import adapter, grid_pictures, guest
from rljob.envs.text.frozenlake import FrozenLake
from rljob.envs.text.openenv import observations
from rljob.envs.text.openenv.client import Observation
from rljob.envs.text.sokoban import Sokoban
from rljob.models.chat import ChatTokenizer
from rljob_api.errors import Refusal
from rljob_api.spec import ModelSpec
from tests.support import agents, jobs, needs, vision
from tests.support import images as container_images
from tests.support.gateway import GatewayHarness
from tests.support.real_agents import END, call

CODE = '''
import io
import numpy as np
import PIL.Image

def pixels(level):
    return np.full((64, 96, 3), level, np.uint8)

def png(level):
    file = io.BytesIO()
    PIL.Image.fromarray(pixels(level)).save(file, "PNG")
    return file.getvalue()

class Env:
    def reset(self, *, seed, options):
        return ["Before", pixels(1), "after"], {}
    def step(self, action):
        observation = {
            "pil": PIL.Image.fromarray(pixels(2)),
            "bytes": png(3),
            "part": [{"type": "text", "text": "A"}, {"type": "image", "image": PIL.Image.fromarray(pixels(4))}],
            "path": [{"type": "image", "image": __file__}],
            "cut": png(3)[:60],
            "floats": pixels(1) / 255,
        }.get(action, action)
        return observation, 1.0, action == "end", False, {}

def crop(width: int):
    """Crops the picture."""
    return ["Cropped.", pixels(5)[:, :width], {"width": width}]

def search():
    """Searches for pictures."""
    return [{"type": "image", "url": "http://127.0.0.1:9/a.png"}]

def brightness(messages):
    return messages[2]["content"][1]["image"].getpixel((0, 0))[0] if len(messages) > 2 else 0
'''
ENV = {"name": "env", "text": {"class": "mine:Env"}}
FIRST, SECOND = vision.picture(1), vision.picture(2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision.save(tmp_path_factory.mktemp("vision"), max_position_embeddings=4096)


@pytest.fixture
def play(check, model):
    """A function that plays one episode of the first task for each script of replies, and returns the rollouts."""
    check.write("code/mine.py", CODE)

    def run(environment, *scripts):
        plan = check(environment, model={"name": str(model)}, sampling={"maxNewTokens": 100})

        async def episode(script):
            async with agents.scripted_worker(plan, lambda _: plan.chat.encode(next(script) + END)) as group:
                return (await group(plan.splits[environment["name"]].all_tasks[0]))[0]

        return [asyncio.run(episode(iter(script))) for script in scripts]

    return run


def levels(rollout):
    """Returns the brightness of each picture in the last prompt."""
    return [placed.image.to_pil().getpixel((0, 0))[0] for placed in rollout.turns[-1].images]


def test_an_observation_may_have_pictures_in_any_form(play):
    spelled = FIRST.to_data_url()[:70]
    good, *bad = play(ENV, ["pil", "bytes", "part", spelled, "end"], ["path"], ["cut"], ["floats"])
    assert levels(good) == [1, 2, 3, 4]
    shown = [message["content"] for message in images.without_images(good.episode.messages)[::2]]
    assert shown == ["Before<image>after", "<image>", "<image>", "A<image>", spelled, "end"]
    for rollout, words in zip(bad, ("as an observation, not", "image that is damaged", "array of uint8"), strict=True):
        assert rollout.episode.reward is None and words in rollout.episode.error


def test_a_sandbox_sends_the_same_pixels_as_a_process():
    pixels = np.asarray(FIRST.to_pil())
    with_alpha = np.dstack([pixels, pixels[..., 0]])
    pil = [FIRST.to_pil().convert(mode) for mode in ("RGB", "P", "CMYK")]
    for picture in (pixels, pixels[::-1, :, :1], with_alpha, FIRST.data, {"type": "image", "image": pixels}, *pil):
        sent = json.loads(json.dumps(guest.with_data_urls(["A", picture])))
        direct, through_guest = (adapter.parse_reset_result((value, {})) for value in (["A", picture], sent))
        assert direct[1]["image"].to_pil().tobytes() == through_guest[1]["image"].to_pil().tobytes()


@pytest.mark.long
def test_a_sandboxed_environment_may_show_a_picture(check, model, tmp_path):
    needs.bubblewrap()
    container_images.python(tmp_path / "python", {})
    check.write("board.png", FIRST.data)
    check.write(
        "code/mine.py",
        """
        class Env:
            def __init__(self, file): self.board = open(file, "rb").read()
            def reset(self, *, seed, options): return ["Look.", self.board], {}
            def step(self, action): return self.board, 1, True, False, {}
        """,
    )
    text = {"class": "mine:Env", "config": {"file": "board.png"}, "sandbox": {"image": "python"}}
    check({"name": "own", "text": text}, model={"name": str(model)}, sandboxes={"localImages": {"python": "python"}})
    assert check.samples["own"].messages == [{"role": "user", "content": images.join_content(["Look.", FIRST])}]


def test_pictures_for_a_model_that_reads_only_text_are_refused(check):
    with pytest.raises(Refusal, match="reads only text"):
        check({"name": "lake", "text": {"id": "frozenlake", "config": {"pictures": True}}})


def test_a_tool_may_return_a_picture_which_a_reward_can_read(play, check):
    path = check.rows("data.jsonl", [{"prompt": "Crop."}])
    environment = jobs.environment(path=path, tools=["mine:crop", "mine:search"])
    environment["dataset"]["rewards"] = [{"function": "mine:brightness"}]
    [rollout] = play(environment, [call("crop", width=32) + call("crop", width=0) + call("search"), "Done."])
    assert (levels(rollout), rollout.turns[-1].images[0].image.size, rollout.episode.reward) == ([5], (32, 64), 5)
    assert [message["content"] for message in images.without_images(rollout.episode.messages)[2:5]] == [
        'Cropped.<image>{"width": 32}',
        "Error: the tool's image has no pixels.",
        '[{"type": "image", "url": "http://127.0.0.1:9/a.png"}]',
    ]


@pytest.mark.parametrize("game", [Sokoban, FrozenLake])
def test_a_games_picture_has_all_that_its_text_has(game):
    tiles = {}
    as_text, as_picture = game(), game(pictures=True)
    for seed in range(40):
        pairs = [[env.reset(seed=seed, options={"split": "train"})[0] for env in (as_text, as_picture)]]
        pairs += [[env.step(move)[0] for env in (as_text, as_picture)] for move in ("down", "right", "up", "left")]
        for text, (_, picture) in pairs:
            size = picture.width // grid_pictures.CELL_PIXELS
            cells = np.asarray(picture).reshape(size, -1, size, grid_pictures.CELL_PIXELS, 3)
            for row, line in enumerate(text.splitlines()[-size:]):
                for column, symbol in enumerate(line.split()):
                    tiles.setdefault(symbol, set()).add(cells[row, :, column].tobytes())
    assert set(tiles) == set("#_OX*P+" if game is Sokoban else "_OGP")
    assert all(len(drawn) == 1 for drawn in tiles.values()) and len(set.union(*tiles.values())) == len(tiles)


def test_an_openenv_servers_images_are_shown_where_they_stand():
    plain = base64.b64encode(FIRST.data).decode()
    shown = observations.ObservedImages(is_shown=True)
    screen = shown.take_from(Observation({"goal": "Click.", "screen": plain}, {}, None, False))
    assert shown.put_into(observations.render(screen, None)) == images.join_content(["goal: Click.\nscreen: ", FIRST])
    template = observations.compile_template("{{ screen }}{{ goal }}")
    assert shown.put_into(observations.render(screen, template)) == images.join_content([FIRST, "Click."])
    result = Observation({"result": {"content": [{"type": "image", "data": plain}]}}, {}, None, False)
    assert shown.put_into(observations.render_tool_result(shown.take_from(result))) == images.join_content([FIRST])
    assert observations.render_tool_result(observations.ObservedImages(is_shown=False).take_from(result)) == "[image]"


@pytest.fixture
def converse(model):
    return GatewayHarness(ChatTokenizer(model, ModelSpec(name=str(model))), END, 4096)


def seen(converse):
    return [[placed.image for placed in request.prompt.images] for request in converse.requests]


def user(*parts):
    return {"role": "user", "content": list(parts)}


def chat_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


async def with_chat_completions(client, _):
    messages = [user(chat_part(FIRST.to_data_url()), {"type": "text", "text": "Go."})]
    options = {"model": "any", "tools": [{"type": "function", "function": {"name": "look"}}]}
    reply = (await client.chat.completions.create(messages=messages, **options)).choices[0].message
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": [chat_part(SECOND.to_data_url())]}
    await client.chat.completions.create(messages=[*messages, reply, result], **options)


async def with_responses(client, _):
    first, second = ({"type": "input_image", "image_url": image.to_data_url()} for image in (FIRST, SECOND))
    options = {"model": "any", "tools": [{"type": "function", "name": "look"}]}
    reply = await client.responses.create(input=[user(first, {"type": "input_text", "text": "Go."})], **options)
    result = {"type": "function_call_output", "call_id": reply.output[0].call_id, "output": [second]}
    await client.responses.create(input=[result], previous_response_id=reply.id, **options)


async def with_anthropic(_, client):
    sources = ({"type": "base64", "data": base64.b64encode(image.data).decode()} for image in (FIRST, SECOND))
    first, second = ({"type": "image", "source": source | {"media_type": "image/png"}} for source in sources)
    messages = [user(first, {"type": "text", "text": "Go."})]
    options = {"model": "any", "tools": [{"name": "look", "input_schema": {}}]}
    counted = await client.messages.count_tokens(messages=messages, **options)
    reply = await client.messages.create(messages=messages, max_tokens=99, **options)
    assert counted.input_tokens == reply.usage.input_tokens
    result = {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": [second]}
    messages += [{"role": "assistant", "content": reply.content}, user(result)]
    await client.messages.create(messages=messages, max_tokens=99, **options)


@pytest.mark.parametrize("agent", [with_chat_completions, with_responses, with_anthropic])
def test_each_api_carries_images_in_the_task_and_in_a_tools_result(converse, agent):
    converse(agent, call("look"), "Done.")
    assert seen(converse) == [[FIRST], [FIRST, SECOND]]
    assert converse.trained == [f"{call('look')}{END}Done.{END}"]
    assert converse.contents("user") == [images.join_content([FIRST, "Go."])]


def test_a_history_with_another_picture_is_another_row(converse):
    async def agent(client, _):
        await client.chat.completions.create(model="any", messages=[user(chat_part(FIRST.to_data_url()))])
        rest = [{"role": "assistant", "content": "A cat."}, {"role": "user", "content": "Sure?"}]
        await client.chat.completions.create(model="any", messages=[user(chat_part(SECOND.to_data_url())), *rest])

    converse(agent, "A cat.", "Yes.")
    assert [[placed.image for placed in row.images] for row in converse.rows] == [[FIRST], [SECOND]]
    assert images.images_of(converse.conversation.messages) == [FIRST, SECOND]


def test_an_agent_cannot_make_the_worker_open_a_file_or_a_url(converse, tmp_path):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            self.send_error(404)

    fetched = []
    (file := tmp_path / "secret.png").write_bytes(FIRST.data)
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    urls = [f"http://127.0.0.1:{server.server_port}/a.png", file.as_uri(), str(file), FIRST.to_data_url()[:200]]

    async def agent(client, _):
        for url in urls:
            with pytest.raises(openai.BadRequestError, match="The task comes with an attachment that is"):
                await client.chat.completions.create(model="any", messages=[user(chat_part(url))])
        earlier = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "Where?"}]
        await client.chat.completions.create(model="any", messages=[*earlier, user(*map(chat_part, urls))])
        tiny = chat_part(images.Image.from_pil(PIL.Image.new("RGB", (1, 1))).to_data_url())
        with pytest.raises(openai.BadRequestError, match="at most 256 images"):
            await client.chat.completions.create(model="any", messages=[user(*[tiny] * 257)])

    converse(agent, "Done.")
    server.shutdown()
    server.server_close()
    assert (fetched, seen(converse), converse.prompt(0).count("is left out here")) == ([], [[]], 4)


def test_a_job_without_the_tower_tells_the_agent_how_to_get_it(model):
    async def agent(client, _):
        with pytest.raises(openai.BadRequestError, match="readsImages"):
            await with_chat_completions(client, None)

    GatewayHarness(ChatTokenizer(model, ModelSpec(name=str(model)), has_tower=False), END, 4096)(agent)
