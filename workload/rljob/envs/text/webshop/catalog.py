"""WebShop's products, and the search over them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import bm25s

from rljob import seeds
from rljob.envs.dataset import tables
from rljob_api.base import Json

RESULTS = 50
PRICE_IF_UNKNOWN = 100.0


@dataclass(frozen=True, slots=True)
class Product:
    asin: str
    title: str
    price: float
    description: str = ""
    features: Sequence[str] = ()
    attributes: Sequence[str] = ()
    options: Sequence[tuple[str, Sequence[str]]] = ()
    query: str = ""
    categories: Sequence[str] = ()

    @property
    def text(self) -> str:
        return " ".join([self.title, self.description, *self.features]).lower()


class Catalog:
    def __init__(self, path: str, annotations: Json) -> None:
        self.products = {product.asin: product for product in _read(path, annotations)}
        if not self.products:
            raise ValueError(f"{path} has no products")
        self._in_order = list(self.products.values())
        texts = [
            " ".join([each.text, *(value for _, values in each.options for value in values)]) for each in self._in_order
        ]
        # The parameters of Pyserini, which WebShop searches with.
        self._index: Any = bm25s.BM25(k1=0.9, b=0.4, method="lucene")
        self._index.index(bm25s.tokenize(texts, stopwords="en", show_progress=False), show_progress=False)

    def search(self, query: str) -> list[Product]:
        [words] = bm25s.tokenize([query], stopwords="en", return_ids=False, show_progress=False)
        if not words:
            return []
        scores = self._index.get_scores(words)
        return [self._in_order[index] for index in (-scores).argsort(kind="stable")[:RESULTS] if scores[index] > 0]


def rows_of(path: str) -> Iterator[Json]:
    with open(path, "rb") as file:
        yield from tables.read(file, path, (), lambda _: None)


def _read(path: str, annotations: Json) -> Iterator[Product]:
    """From documents.jsonl, which WebShop makes for its index, or from the items_shuffle.json that it starts with."""
    for number, row in enumerate(rows_of(path), 1):
        item = row.get("product", row)
        if not isinstance(item, dict) or "asin" not in item or "name" not in item:
            raise ValueError(f"{path}, row {number} is not a WebShop product: it lacks asin or name")
        if not re.fullmatch(r"\w{1,10}", asin := item["asin"]) or asin == "nan":
            continue
        features, noted = item.get("small_description") or [], annotations.get(asin)
        yield Product(
            asin=asin,
            title=item["name"],
            price=_price(asin, item.get("pricing")),
            description=item.get("full_description") or "",
            features=features if isinstance(features, list) else [features],
            attributes=(noted.get("attributes") if isinstance(noted, dict) else None) or item.get("Attributes") or (),
            options=[
                (name, values) for name, values in sorted((item.get("options") or _options(item)).items()) if values
            ],
            query=(item.get("query") or "").lower().strip(),
            categories=[part.strip() for part in (item.get("product_category") or "").split("\u203a") if part.strip()],
        )


def _price(asin: str, pricing: str | list[float] | None) -> float:
    """One price from a range, and always the same one."""
    if isinstance(pricing, str):
        pricing = [float(each.replace(",", "")) for each in re.findall(r"\d[\d,]*(?:\.\d+)?", pricing)]
    prices = (pricing or [PRICE_IF_UNKNOWN])[:2]
    return round(prices[0] + (prices[-1] - prices[0]) * seeds.derive(asin) / 2**63, 2)


def _options(item: Json) -> dict[str, list[str]]:
    return {
        name.lower(): [each["value"].strip().replace("/", " | ").lower() for each in values or ()]
        for name, values in (item.get("customization_options") or {}).items()
    }
