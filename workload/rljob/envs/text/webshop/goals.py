"""What a shopper is asked to buy, and what a purchase is worth."""

import random
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bm25s.stopwords import STOPWORDS_EN_PLUS
from rapidfuzz import fuzz, utils

from rljob.envs.text.webshop.catalog import Product
from rljob_api.base import Json

ALIKE = 85


@dataclass(frozen=True)
class Goal:
    product: Product
    instruction: str
    attributes: Sequence[str]
    options: Sequence[str] = ()
    price_limit: float = float("inf")


def instructions_in(noted: Json | list[Json] | None) -> list[Json]:
    """A product has one instruction in items_ins_v2.json, and a list of people's in items_human_ins.json."""
    entries = noted if isinstance(noted, list) else [noted or {}]
    return [each for each in entries if each.get("instruction") and each.get("instruction_attributes")]


def draw_goal(product: Product, entry: Json, chance: random.Random) -> Goal:
    text, options = entry["instruction"].strip("."), entry.get("instruction_options")
    if options is None:
        chosen = {name: chance.choice(values) for name, values in product.options}
        options = list(chosen.values())
        text += " with " + ", and ".join(f"{name}: {value}" for name, value in chosen.items()) if chosen else ""
    limits = [limit for limit in range(10, 1000, 10) if limit > product.price][:4]
    if len(limits) < 2:
        return Goal(product, text, entry["instruction_attributes"], options)
    limit = max(chance.sample(limits, 2))
    return Goal(
        product, f"{text}, and price lower than {limit:.2f} dollars", entry["instruction_attributes"], options, limit
    )


def reward(goal: Goal, bought: Product, options: Collection[str]) -> float:
    """The share of the wanted attributes, options and price that are met, times how well the kind of product fits."""
    met = sum(_among(wanted, bought.attributes) or wanted in bought.text for wanted in goal.attributes)
    met += sum(_chosen(wanted, options, bought) for wanted in goal.options)
    met += bought.price <= goal.price_limit
    return type_reward(goal.product, bought) * met / (len(goal.attributes) + len(goal.options) + 1)


def type_reward(wanted: Product, bought: Product) -> float:
    words = _content_words(wanted.title)
    overlap = len(words & _content_words(bought.title)) / len(words) if words else 0.2
    if overlap < 0.1:
        return 0.1 if overlap else 0.0
    same_kind = wanted.query == bought.query or len(set(wanted.categories) & set(bought.categories)) >= 2
    return 1.0 if same_kind or overlap > 0.2 else 0.5


def _chosen(wanted: str, options: Collection[str], product: Product) -> bool:
    """Loose wording may stand for an option. But where it is an option itself, x-large will not do for large."""
    if any(wanted in values for _, values in product.options):
        return wanted in options
    return _among(wanted, options)


def _among(wanted: str, given: Collection[str]) -> bool:
    return any(fuzz.token_set_ratio(wanted, each, processor=utils.default_process) > ALIKE for each in given)


def _content_words(title: str) -> set[str]:
    """WebShop takes a title's nouns, with spaCy. Titles are nearly all nouns, so this takes all but the small words."""
    return set(re.findall(r"[^\W\d_]{2,}", title.lower())) - set(STOPWORDS_EN_PLUS)
