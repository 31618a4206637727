import os

import pytest
from hypothesis import settings

from rljob_api.launch import NO_USAGE_REPORTS

os.environ.update(NO_USAGE_REPORTS)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests that train a real model for minutes")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: trains a real model for minutes; runs only with --long")


def pytest_collection_modifyitems(config, items):
    order = ["unit", "integration", "e2e"]
    items.sort(key=lambda item: order.index(item.path.parent.name))
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support import tiny

    return tiny.make_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture
def check(tmp_path, tiny_model):
    from tests.support.checking import Checker

    return Checker(tmp_path, tiny_model)
