"""The WebShop environment: its pages, and the actions that move between them."""

import functools
import random
import re
from typing import Any

from rljob import seeds
from rljob.envs.text.grids import HELD_OUT_ONE_IN
from rljob.envs.text.webshop.catalog import Catalog, Product, read_rows
from rljob.envs.text.webshop.goals import reward, sample_goal, usable_instructions
from rljob.models.thinking import strip_thinking
from rljob_api.base import Json

HOW_TO_SHOP = (
    "You are in a web shop. Buy the product that fits the instruction best. "
    "Reply with one action: search[words], or click[button] for a button shown in square brackets."
)
INVALID_ACTION = "That did nothing. Reply with search[words], or click[button] for a button on the page."
RESULTS_PER_PAGE = 10
# The labels of the buttons.
BACK = "Back to Search"
NEXT = "Next >"
PREVIOUS = "< Prev"
BUY = "Buy Now"
DETAILS = ("Description", "Features", "Reviews")


@functools.cache
def _load(products: str, goals: str) -> tuple[Catalog, dict[str, list[tuple[Product, Json]]]]:
    """Reads the two files. Returns the catalog, and for each split its pairs of a product and an instruction entry."""
    annotations = {asin: annotation for row in read_rows(goals) for asin, annotation in row.items()}
    if not all(isinstance(annotation, dict | list) for annotation in annotations.values()):
        raise ValueError(f"{goals} does not map product ids to instructions, as items_ins_v2.json does")
    catalog = Catalog(products, annotations)
    goal_asins = [asin for asin in catalog.products if usable_instructions(annotations.get(asin))]
    goal_asins.sort(key=seeds.derive)
    if len(goal_asins) < 2:
        raise ValueError(f"fewer than two products of {products} have an instruction in {goals}")
    # The split is by product, so that a held-out product is never a goal in training, with any options or wording.
    held_out_count = max(len(goal_asins) // HELD_OUT_ONE_IN, 1)
    return catalog, {
        split: [(catalog.products[asin], entry) for asin in asins for entry in usable_instructions(annotations[asin])]
        for split, asins in (("eval", goal_asins[:held_out_count]), ("train", goal_asins[held_out_count:]))
    }


def _parse_action(reply: str) -> tuple[str, str]:
    """Returns the verb and the argument of the reply's last action, or two empty strings if it has none."""
    # The pattern matches search[...] or click[...] on one line. The argument may contain one level of brackets.
    actions = re.findall(r"\b(search|click)\[((?:[^\[\]\n]|\[[^\[\]\n]*\])*)\]", strip_thinking(reply), re.IGNORECASE)
    if not actions:
        return "", ""
    verb, argument = actions[-1]
    return verb.lower(), argument.strip()


class WebShop:
    """A shop in which the policy searches for and buys a product. `products` and `goals` are paths of WebShop's files.

    There are four pages: the search page (`_results` is None), a list of results, a product (`_product` is set), and
    one of that product's `DETAILS` (`_detail` is set too). Only the purchase earns a reward, and it ends the episode.
    """

    @staticmethod
    def preload(products: str, goals: str) -> None:
        """Loads and indexes the catalog once, for all instances to share."""
        _load(products, goals)

    def __init__(self, products: str, goals: str) -> None:
        self._catalog, self._tasks = _load(products, goals)

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        tasks = self._tasks[options["split"]]
        # Held-out seeds count up from 0, so they cover every goal before any is repeated.
        index = seed if options["split"] == "eval" else seeds.derive(seed)
        product, entry = tasks[index % len(tasks)]
        self.goal = sample_goal(product, entry, random.Random(seed))
        self._show_results(None)
        return f"{HOW_TO_SHOP}\nInstruction: {self.goal.instruction}", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        verb, argument = _parse_action(action)
        button = next((label for label in self._buttons() if label.lower() == argument.lower()), None)
        if verb == "search":
            self._show_results(self._catalog.search(argument))
        elif verb != "click" or button is None:
            return INVALID_ACTION, 0.0, False, False, {}
        elif button == BUY and self._product:
            score = reward(self.goal, self._product, self._chosen_options.values())
            return "Thank you for shopping.", score, True, False, {"success": score == 1}
        else:
            self._click(button)
        return self._render(), 0.0, False, False, {}

    def _show_results(self, results: list[Product] | None) -> None:
        """Goes to the first page of `results`, or to the search page if that is None."""
        self._results = results
        self._page_start = 0
        self._show_product(None)

    def _show_product(self, product: Product | None) -> None:
        """Goes to a product's page, or back to the results if `product` is None."""
        self._product = product
        self._chosen_options: dict[str, str] = {}
        self._detail: str | None = None

    def _click(self, button: str) -> None:
        if button == BACK:
            self._show_results(None)
        elif self._detail:
            self._detail = None
        elif self._product is None and button in (NEXT, PREVIOUS):
            self._page_start += RESULTS_PER_PAGE if button == NEXT else -RESULTS_PER_PAGE
        elif self._product is None:
            self._show_product(self._catalog.products[button])
        elif button == PREVIOUS:
            self._show_product(None)
        elif button in DETAILS:
            self._detail = button
        else:
            # Two options may offer the same value. It is then assigned to the first that does not have it yet.
            names = [name for name, values in self._product.options if button in values]
            option = next((name for name in names if self._chosen_options.get(name) != button), names[0])
            self._chosen_options[option] = button

    def _results_on_page(self) -> list[Product]:
        return (self._results or [])[self._page_start : self._page_start + RESULTS_PER_PAGE]

    def _navigation_buttons(self) -> list[str]:
        """Returns the buttons in the last line of the current page."""
        if self._results is None:
            return []
        if self._product:
            return [BACK, PREVIOUS] if self._detail else [BACK, PREVIOUS, *DETAILS, BUY]
        buttons = [BACK]
        if self._page_start > 0:
            buttons.append(PREVIOUS)
        if self._page_start + RESULTS_PER_PAGE < len(self._results):
            buttons.append(NEXT)
        return buttons

    def _buttons(self) -> list[str]:
        """Returns everything that can be clicked on the current page."""
        buttons = self._navigation_buttons()
        if self._product is None:
            buttons += [product.asin for product in self._results_on_page()]
        elif not self._detail:
            buttons += [value for _, values in self._product.options for value in values]
        return buttons

    def _render(self) -> str:
        """Returns the current page as the model's observation."""
        product = self._product
        if self._results is None:
            return f"Instruction: {self.goal.instruction}\nSearch with search[words]."
        if product is None:
            lines = [f"Page {self._page_start // RESULTS_PER_PAGE + 1} (results: {len(self._results)})"]
            lines += [f"[{result.asin}] {result.title} ${result.price:.2f}" for result in self._results_on_page()]
        elif self._detail:
            details = {"Description": product.description, "Features": "\n".join(product.features)}
            lines = [details.get(self._detail) or "None."]
        else:
            lines = [product.title, f"Price: ${product.price:.2f}"]
            for name, values in product.options:
                chosen = f" (chosen: {self._chosen_options[name]})" if name in self._chosen_options else ""
                lines.append(f"{name}{chosen}: {' '.join(f'[{value}]' for value in values)}")
        return "\n".join([*lines, " ".join(f"[{button}]" for button in self._navigation_buttons())])
