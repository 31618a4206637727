"""WebShop's product catalog, with full-text search."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import bm25s

from rljob import seeds
from rljob.envs.dataset import tables
from rljob_api.base import Json

MAX_RESULTS = 50
PRICE_IF_UNKNOWN = 100.0


@dataclass(frozen=True, slots=True)
class Product:
    """One product in the shop."""

    asin: str
    """Amazon's product id, which is also the product's button in search results."""
    title: str
    price: float
    description: str = ""
    features: Sequence[str] = ()
    attributes: Sequence[str] = ()
    """Phrases that describe the product. They are used for the reward, and are not shown."""
    options: Sequence[tuple[str, Sequence[str]]] = ()
    """The name of each option, such as the size, and the values to choose from."""
    query: str = ""
    """The search query with which the product was collected for the dataset."""
    categories: Sequence[str] = ()

    @property
    def text(self) -> str:
        return " ".join([self.title, self.description, *self.features]).lower()


class Catalog:
    """The products in the file at `path`, with a BM25 index. `annotations` is the goals file, by product id."""

    def __init__(self, path: str, annotations: Json) -> None:
        self.products = {product.asin: product for product in _read_products(path, annotations)}
        if not self.products:
            raise ValueError(f"{path} has no products")
        self._indexed_products = list(self.products.values())
        texts = [
            " ".join([product.text, *(value for _, values in product.options for value in values)])
            for product in self._indexed_products
        ]
        # These are the parameters of Pyserini, which the original WebShop searches with.
        self._index: Any = bm25s.BM25(k1=0.9, b=0.4, method="lucene")
        self._index.index(bm25s.tokenize(texts, stopwords="en", show_progress=False), show_progress=False)

    def search(self, query: str) -> list[Product]:
        """Returns up to `MAX_RESULTS` products that match the query, best first."""
        [words] = bm25s.tokenize([query], stopwords="en", return_ids=False, show_progress=False)
        if not words:
            return []
        scores = self._index.get_scores(words)
        best = (-scores).argsort(kind="stable")[:MAX_RESULTS]
        return [self._indexed_products[index] for index in best if scores[index] > 0]


def read_rows(path: str) -> Iterator[Json]:
    with open(path, "rb") as file:
        yield from tables.read(file, path, (), lambda _: None)


def _read_products(path: str, annotations: Json) -> Iterator[Product]:
    """Reads WebShop's items_shuffle.json, or the documents.jsonl that it generates for its search index."""
    for number, row in enumerate(read_rows(path), 1):
        record = row.get("product", row)
        if not isinstance(record, dict) or "asin" not in record or "name" not in record:
            raise ValueError(f"{path}, row {number} is not a WebShop product: it lacks asin or name")
        asin = record["asin"]
        if not re.fullmatch(r"\w{1,10}", asin) or asin == "nan":
            continue
        features = record.get("small_description") or []
        annotation = annotations.get(asin)
        annotated_attributes = annotation.get("attributes") if isinstance(annotation, dict) else None
        options = record.get("options") or _customization_options(record)
        categories = (record.get("product_category") or "").split("\u203a")
        yield Product(
            asin=asin,
            title=record["name"],
            price=_price(asin, record.get("pricing")),
            description=record.get("full_description") or "",
            features=features if isinstance(features, list) else [features],
            attributes=annotated_attributes or record.get("Attributes") or (),
            options=[(name, values) for name, values in sorted(options.items()) if values],
            query=(record.get("query") or "").lower().strip(),
            categories=[category.strip() for category in categories if category.strip()],
        )


def _price(asin: str, pricing: str | list[float] | None) -> float:
    """Returns the product's price. If `pricing` is a range, a hash of `asin` picks a price within it."""
    if isinstance(pricing, str):
        pricing = [float(number.replace(",", "")) for number in re.findall(r"\d[\d,]*(?:\.\d+)?", pricing)]
    prices = (pricing or [PRICE_IF_UNKNOWN])[:2]
    return round(prices[0] + (prices[-1] - prices[0]) * seeds.derive(asin) / 2**63, 2)


def _customization_options(record: Json) -> dict[str, list[str]]:
    """Returns the normalised options of a record in items_shuffle.json."""
    return {
        name.lower(): [choice["value"].strip().replace("/", " | ").lower() for choice in choices or ()]
        for name, choices in (record.get("customization_options") or {}).items()
    }
