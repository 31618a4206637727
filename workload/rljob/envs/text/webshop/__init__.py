"""WebShop (Yao et al., 2022), on its own data files, with BM25 in place of Lucene."""

from rljob.envs.text.webshop.shop import WebShop

__all__ = ["WebShop"]
