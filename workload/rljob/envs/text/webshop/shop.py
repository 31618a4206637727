"""The shop's pages and actions."""

import functools
import random
import re
from typing import Any

from rljob import seeds
from rljob.envs.text.grids import HELD_OUT_ONE_IN
from rljob.envs.text.webshop import goals as rules
from rljob.envs.text.webshop.catalog import Catalog, Product, rows_of
from rljob.models.thinking import after_thinking
from rljob_api.base import Json

HOW_TO_SHOP = (
    "You are in a web shop. Buy the product that fits the instruction best. "
    "Reply with one action: search[words], or click[button] for a button shown in square brackets."
)
PER_PAGE = 10
BACK, NEXT, PREVIOUS, BUY = "Back to Search", "Next >", "< Prev", "Buy Now"
DETAILS = ("Description", "Features", "Reviews")


@functools.cache
def _load(products: str, goals: str) -> tuple[Catalog, dict[str, list[tuple[Product, Json]]]]:
    annotations = {asin: noted for row in rows_of(goals) for asin, noted in row.items()}
    if not all(isinstance(noted, dict | list) for noted in annotations.values()):
        raise ValueError(f"{goals} does not map product ids to instructions, as items_ins_v2.json does")
    catalog = Catalog(products, annotations)
    wanted = sorted(
        (asin for asin in catalog.products if rules.instructions_in(annotations.get(asin))), key=seeds.derive
    )
    if len(wanted) < 2:
        raise ValueError(f"fewer than two products of {products} have an instruction in {goals}")
    # By product, so that a held-out one is never the goal in training, with any options or wording.
    cut = max(len(wanted) // HELD_OUT_ONE_IN, 1)
    return catalog, {
        split: [(catalog.products[asin], entry) for asin in asins for entry in rules.instructions_in(annotations[asin])]
        for split, asins in (("eval", wanted[:cut]), ("train", wanted[cut:]))
    }


class WebShop:
    @staticmethod
    def preload(products: str, goals: str) -> None:
        _load(products, goals)

    def __init__(self, products: str, goals: str) -> None:
        self._catalog, self._tasks = _load(products, goals)

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        tasks = self._tasks[options["split"]]
        # Held-out seeds count from 0, and so go through all the goals before any comes again.
        product, entry = tasks[(seed if options["split"] == "eval" else seeds.derive(seed)) % len(tasks)]
        self.goal = rules.draw_goal(product, entry, random.Random(seed))
        self._show_results(None)
        return f"{HOW_TO_SHOP}\nInstruction: {self.goal.instruction}", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        named = re.findall(
            r"\b(search|click)\[((?:[^\[\]\n]|\[[^\[\]\n]*\])*)\]", after_thinking(action), re.IGNORECASE
        )
        verb, argument = (named[-1][0].lower(), named[-1][1].strip()) if named else ("", "")
        button = next((each for each in self._buttons() if each.lower() == argument.lower()), None)
        if verb == "search":
            self._show_results(self._catalog.search(argument))
        elif verb != "click" or button is None:
            return (
                "That did nothing. Reply with search[words], or click[button] for a button on the page.",
                0.0,
                False,
                False,
                {},
            )
        elif button == BUY and self._product:
            reward = rules.reward(self.goal, self._product, self._chosen.values())
            return "Thank you for shopping.", reward, True, False, {"success": reward == 1}
        else:
            self._click(button)
        return self._page(), 0.0, False, False, {}

    def _show_results(self, results: list[Product] | None) -> None:
        self._results, self._first = results, 0
        self._show_product(None)

    def _show_product(self, product: Product | None) -> None:
        self._product = product
        self._chosen: dict[str, str] = {}
        self._detail: str | None = None

    def _click(self, button: str) -> None:
        if button == BACK:
            self._show_results(None)
        elif self._detail:
            self._detail = None
        elif self._product is None and button in (NEXT, PREVIOUS):
            self._first += PER_PAGE if button == NEXT else -PER_PAGE
        elif self._product is None:
            self._show_product(self._catalog.products[button])
        elif button == PREVIOUS:
            self._show_product(None)
        elif button in DETAILS:
            self._detail = button
        else:
            # Two options may offer the same value. It then goes to the first that does not have it yet.
            names = [name for name, values in self._product.options if button in values]
            self._chosen[next((name for name in names if self._chosen.get(name) != button), names[0])] = button

    def _listed(self) -> list[Product]:
        return (self._results or [])[self._first : self._first + PER_PAGE]

    def _navigation(self) -> list[str]:
        if self._results is None:
            return []
        if self._product:
            return [BACK, PREVIOUS, *([] if self._detail else [*DETAILS, BUY])]
        return [BACK, *[PREVIOUS] * (self._first > 0), *[NEXT] * (self._first + PER_PAGE < len(self._results))]

    def _buttons(self) -> list[str]:
        if self._product is None:
            return [*self._navigation(), *(product.asin for product in self._listed())]
        return [
            *self._navigation(),
            *(value for _, values in self._product.options for value in values if not self._detail),
        ]

    def _page(self) -> str:
        product = self._product
        if self._results is None:
            return f"Instruction: {self.goal.instruction}\nSearch with search[words]."
        if product is None:
            lines = [f"Page {self._first // PER_PAGE + 1} (results: {len(self._results)})"]
            lines += [f"[{each.asin}] {each.title} ${each.price:.2f}" for each in self._listed()]
        elif self._detail:
            details = {"Description": product.description, "Features": "\n".join(product.features)}
            lines = [details.get(self._detail) or "None."]
        else:
            lines = [product.title, f"Price: ${product.price:.2f}"]
            for name, values in product.options:
                chosen = f" (chosen: {self._chosen[name]})" if name in self._chosen else ""
                lines.append(f"{name}{chosen}: {' '.join(f'[{value}]' for value in values)}")
        return "\n".join([*lines, " ".join(f"[{button}]" for button in self._navigation())])
