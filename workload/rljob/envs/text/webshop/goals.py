"""WebShop's goals, which say what to buy, and the reward for a purchase."""

import random
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bm25s.stopwords import STOPWORDS_EN_PLUS
from rapidfuzz import fuzz, utils

from rljob.envs.text.webshop.catalog import Product
from rljob_api.base import Json

# Two phrases match if their similarity, from 0 to 100, is above this.
FUZZY_MATCH_THRESHOLD = 85


@dataclass(frozen=True)
class Goal:
    """The instruction of one episode, and the criteria that a purchase is scored by."""

    product: Product
    """The product that the instruction was written for. Other products can earn the full reward too."""
    instruction: str
    attributes: Sequence[str]
    options: Sequence[str] = ()
    price_limit: float = float("inf")


def usable_instructions(annotation: Json | list[Json] | None) -> list[Json]:
    """Returns a product's instruction entries that have both text and attributes.

    A product has one entry in items_ins_v2.json, and a list of entries written by people in items_human_ins.json.
    """
    entries = annotation if isinstance(annotation, list) else [annotation or {}]
    return [entry for entry in entries if entry.get("instruction") and entry.get("instruction_attributes")]


def sample_goal(product: Product, entry: Json, rng: random.Random) -> Goal:
    """Returns a goal for an instruction entry, with a random price limit, and random options if it names none."""
    instruction = entry["instruction"].strip(".")
    options = entry.get("instruction_options")
    if options is None:
        chosen = {name: rng.choice(values) for name, values in product.options}
        options = list(chosen.values())
        if chosen:
            instruction += " with " + ", and ".join(f"{name}: {value}" for name, value in chosen.items())
    price_limits = [limit for limit in range(10, 1000, 10) if limit > product.price][:4]
    if len(price_limits) < 2:
        return Goal(product, instruction, entry["instruction_attributes"], options)
    price_limit = max(rng.sample(price_limits, 2))
    instruction += f", and price lower than {price_limit:.2f} dollars"
    return Goal(product, instruction, entry["instruction_attributes"], options, price_limit)


def reward(goal: Goal, bought: Product, options: Collection[str]) -> float:
    """Returns the fraction of the goal's attributes, options and price limit that are met, times `type_reward`."""
    criteria = [
        *(_fuzzy_contains(bought.attributes, wanted) or wanted in bought.text for wanted in goal.attributes),
        *(_has_chosen_option(wanted, options, bought) for wanted in goal.options),
        bought.price <= goal.price_limit,
    ]
    return type_reward(goal.product, bought) * criteria.count(True) / len(criteria)


def type_reward(wanted: Product, bought: Product) -> float:
    """Returns how well the type of product matches, from 0 to 1, by the words of the titles and the categories."""
    words = _content_words(wanted.title)
    overlap = len(words & _content_words(bought.title)) / len(words) if words else 0.2
    if overlap < 0.1:
        return 0.1 if overlap else 0.0
    same_category = wanted.query == bought.query or len(set(wanted.categories) & set(bought.categories)) >= 2
    return 1.0 if same_category or overlap > 0.2 else 0.5


def _has_chosen_option(wanted: str, chosen: Collection[str], product: Product) -> bool:
    """Whether `wanted` is among the `chosen` options.

    If the product offers exactly `wanted`, the match must be exact, so that x-large does not count as large.
    Otherwise a similar wording is enough.
    """
    if any(wanted in values for _, values in product.options):
        return wanted in chosen
    return _fuzzy_contains(chosen, wanted)


def _fuzzy_contains(phrases: Collection[str], wanted: str) -> bool:
    return any(
        fuzz.token_set_ratio(wanted, phrase, processor=utils.default_process) > FUZZY_MATCH_THRESHOLD
        for phrase in phrases
    )


def _content_words(title: str) -> set[str]:
    """Returns the title's words of two or more letters, without stop words.

    The original WebShop extracts nouns with spaCy. Titles consist almost entirely of nouns, so this comes close.
    """
    return set(re.findall(r"[^\W\d_]{2,}", title.lower())) - set(STOPWORDS_EN_PLUS)
