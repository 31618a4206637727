"""The built-in WebShop environment (Yao et al., 2022). It reads the original data, with bm25s in place of Lucene."""

from rljob.envs.text.webshop.shop import WebShop

__all__ = ["WebShop"]
