"""The built-in text environments, run with scripted actions."""

import copy
import json
import re

import pytest

from rljob.envs.text.frozenlake import FrozenLake
from rljob.envs.text.sokoban import Sokoban
from rljob.envs.text.webshop import WebShop
from rljob.envs.text.webshop.catalog import Product
from rljob.envs.text.webshop.goals import Goal, reward
from tests.support import needs

TRAIN, EVAL = {"split": "train"}, {"split": "eval"}


def solve(environment, max_moves):
    """The rewards along a shortest way to success, found by trying every move."""
    frontier, seen = [(environment, [])], set()
    for state, rewards in frontier:
        for move in ("up", "down", "left", "right") if len(rewards) < max_moves else ():
            observation, gained, terminated, _, info = (after := copy.deepcopy(state)).step(move)
            if info["success"]:
                assert terminated
                return [*rewards, gained]
            if not terminated and observation not in seen:
                seen.add(observation)
                frontier.append((after, [*rewards, gained]))
    return None


@pytest.mark.parametrize(
    ("make", "total"),
    [
        (FrozenLake, lambda moves: 1),
        (Sokoban, lambda moves: 11 - 0.1 * moves),
        (lambda: Sokoban(7, 2), lambda moves: 12 - 0.1 * moves),
    ],
)
def test_every_level_can_be_solved(make, total):
    for seed in range(6):
        (environment := make()).reset(seed=seed, options=TRAIN)
        rewards = solve(environment, 15 if isinstance(environment, FrozenLake) else 8)
        assert sum(rewards) == pytest.approx(total(len(rewards)))


@pytest.mark.parametrize("environment", [FrozenLake(3), Sokoban(5)])
def test_a_seed_gives_one_level_and_no_held_out_level_is_trained_on(environment):
    def levels(options):
        return [environment.reset(seed=seed, options=options)[0] for seed in range(200)]

    assert levels(TRAIN) == levels(TRAIN)
    assert len(set(levels(EVAL))) > 3
    assert not set(levels(TRAIN)) & set(levels(EVAL))


def start_where(environment, pattern):
    return next(
        text for seed in range(2000) if re.search(pattern, text := environment.reset(seed=seed, options=TRAIN)[0])
    )


def test_frozenlake_ends_in_a_hole_and_not_at_an_edge_or_on_nonsense():
    start_where(lake := FrozenLake(), "\nP O")
    assert lake.step("up")[1:3] == (0, False)
    assert "not a move" in lake.step("upwards")[0]
    assert lake.step("<think>down?</think>Not left, but RIGHT.")[1:3] == (0, True)


def test_slippery_ice_moves_sideways_and_never_backwards():
    lake, places = FrozenLake(slippery=True), set()
    for seed in range(30):
        lake.reset(seed=seed, options=TRAIN)
        places.add(lake.step("up")[0].index("P"))
    assert places == {0, 2}


def test_a_box_does_not_go_through_a_wall():
    before = start_where(room := Sokoban(), "P X #")
    assert room.step("right")[:2] == (before.partition("\n")[2], -0.1)


WANTED = Product(
    "A",
    "Cotton summer beach dress with pockets",
    20,
    attributes=["machine wash", "slim fit"],
    options=[("size", ["large", "x-large"])],
    query="dresses",
    categories=["Clothing", "Women", "Dresses"],
)
GOAL = Goal(WANTED, "", ["machine wash", "slim fit"], ["large"], price_limit=30)
LONG = "one two three four five six seven eight nine ten eleven twelve".replace(" ", "x ") + "x"


def other(title, price=20, **fields):
    return Product("B", title, price, **{"attributes": WANTED.attributes, "options": WANTED.options, **fields})


@pytest.mark.parametrize(
    ("bought", "options", "expected"),
    [
        (WANTED, ["large"], 1),
        (WANTED, ["x-large"], 3 / 4),
        (WANTED, [], 3 / 4),
        (other("Linen beach dress"), ["large"], 1),
        (other("Linen beach dress", price=31), ["large"], 3 / 4),
        (other("Linen beach dress", attributes=["wash machine"]), [], 2 / 4),
        (other("Linen beach dress", attributes=[], description="A slim fit."), [], 2 / 4),
        (other("Beach towel"), ["large"], 0.5),
        (other("Evening dress", query="dresses"), ["large"], 1),
        (other("Evening dress", categories=["Clothing", "Women"]), ["large"], 1),
        (other("Garden hose with nozzle", query="dresses"), ["large"], 0),
    ],
)
def test_a_purchase_earns_its_type_times_the_share_of_attributes_options_and_price(bought, options, expected):
    assert reward(GOAL, bought, options) == expected


def test_a_title_that_barely_overlaps_earns_a_tenth():
    goal = Goal(other(LONG), "", WANTED.attributes)
    assert reward(goal, other("onex thing"), []) == pytest.approx(0.1)


@pytest.fixture(scope="module")
def shop():
    return WebShop(
        str(needs.shared("data/webshop/documents_100.jsonl")), str(needs.shared("data/webshop/items_ins_v2_1000.json"))
    )


def buy(shop, product, options):
    assert f"[{product.asin}]" in shop.step(f"search[{re.sub(r'[][]', ' ', product.title)}]")[0]
    for button in (product.asin.lower(), "description", "< prev", *options):
        assert "did nothing" not in shop.step(f"I think I will click[{button}]")[0]
    return shop.step("click[Buy Now]")


def test_a_shopper_who_knows_the_goal_scores_1(shop):
    goals = {"train": set(), "eval": set()}
    for options in (TRAIN, EVAL):
        for seed in range(300):
            assert shop.reset(seed=seed, options=options)[0].endswith(shop.goal.instruction)
            goals[options["split"]].add(shop.goal.product.asin)
            assert buy(shop, shop.goal.product, shop.goal.options)[1:] == (1, True, False, {"success": True})
    assert (len(goals["train"]), len(goals["eval"]), goals["train"] & goals["eval"]) == (36, 8, set())


def test_a_shopper_who_skips_the_options_gets_part_of_it(shop):
    next(seed for seed in range(100) if shop.reset(seed=seed, options=TRAIN) and shop.goal.options)
    met = len(shop.goal.attributes) + 1
    assert buy(shop, shop.goal.product, [])[1] == met / (met + len(shop.goal.options))


def test_pages_and_actions_that_do_nothing(shop):
    shop.reset(seed=0, options=TRAIN)
    for action in ("click[Buy Now]", "buy it", "click[]", "<think>search[x]</think>"):
        assert shop.step(action)[0].startswith("That did nothing")
    for query in ("", "the", "zzzzqq"):
        assert "(results: 0)" in shop.step(f"search[{query}]")[0]
    first, second = shop.step("search[black white color size]")[0], shop.step("click[next >]")[0]
    assert (len(re.findall(r"^\[B0", first, re.MULTILINE)), second[:6], shop.step("click[< Prev]")[0]) == (
        10,
        "Page 2",
        first,
    )
    assert shop.goal.instruction in shop.step("click[back to search]")[0]


def test_webshops_raw_products_and_peoples_instructions(tmp_path):
    sizes = {"Size": [{"value": "Small/Tall"}], "Color": None}
    products = [
        {
            "asin": asin,
            "name": f"Wool {asin} sock",
            "pricing": "$5.00 - $1,200.00",
            "customization_options": sizes,
            "small_description": "Warm",
        }
        for asin in ("AA", "BB")
    ]
    entry = {
        "instruction": "i need warm socks.",
        "instruction_attributes": ["warm"],
        "instruction_options": ["small | tall"],
    }
    (tmp_path / "products.json").write_text(json.dumps(products))
    (tmp_path / "goals.json").write_text(json.dumps({"AA": [entry], "BB": [entry]}))
    shop = WebShop(str(tmp_path / "products.json"), str(tmp_path / "goals.json"))
    shop.reset(seed=0, options=TRAIN)
    assert 5 <= shop.goal.product.price <= 1200
    assert buy(shop, shop.goal.product, ["small | tall"])[1] == 1
