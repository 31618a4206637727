import os

import pytest
from hypothesis import settings

from rljob_api.launch import NO_USAGE_REPORTS

os.environ.update(NO_USAGE_REPORTS)
# Tests share the cores, and torch's idle threads would spin on them.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


ON_REQUEST = {
    "long": "take minutes, most with a real model",
    "gpu": "need a GPU",
    "faults": "make up the whole fault suite",
}
recoveries = []


def pytest_addoption(parser):
    for mark, what in ON_REQUEST.items():
        parser.addoption(f"--{mark}", action="store_true", help=f"also run the tests that {what}")


def pytest_configure(config):
    config.addinivalue_line("markers", "xdist_group: the process that runs the test")
    for mark, what in ON_REQUEST.items():
        config.addinivalue_line("markers", f"{mark}: tests that {what}; they run only with --{mark}")


def process_group(item):
    """With several processes, tests that share something slow to start stay together."""
    shared = [name for name in ("cluster", "ranks", "s3_server") if name in item.fixturenames]
    return shared[0] if shared else item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    order = ["unit", "integration", "gpu", "e2e"]
    items.sort(key=lambda item: order.index(item.path.parent.name))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(process_group(item)))
    for mark in ON_REQUEST:
        if not config.getoption(mark):
            config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(mark)])
            items[:] = [item for item in items if not item.get_closest_marker(mark)]


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        recoveries.extend(dict(report.user_properties).get("recoveries", []))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """The fault suite runs for an hour, and pytest would tell why a job failed only at the end."""
    report = yield
    if report.failed and item.config.getoption("faults"):
        print(report.longreprtext)
    return report


def pytest_unconfigure(config):
    if config.getoption("faults"):
        print("\nSeconds from each fault to a new step, with every actor in its place:")
        for name in sorted({name for name, _ in recoveries}):
            print(f"  {name:45}", *(seconds for each, seconds in recoveries if each == name))
        print(f"{len(recoveries)} faults survived")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from tests.support.s3 import S3

    with S3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    for name, value in s3_server.variables.items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support import tiny

    return tiny.make_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def shell_model(tmp_path_factory):
    from tests.support import agents

    return agents.make_model(tmp_path_factory.mktemp("shell-model"))


@pytest.fixture(scope="session")
def roomy_model(tmp_path_factory):
    """For a scripted engine and long prompts."""
    from tests.support import tiny

    return tiny.make_roomy(tmp_path_factory.mktemp("roomy-model"))


@pytest.fixture
def check(tmp_path, tiny_model):
    from tests.support.checking import Checker

    return Checker(tmp_path, tiny_model)


@pytest.fixture(scope="session")
def ranks():
    """Trainer ranks by their number. They start when first asked for, since that takes longer than most tests."""
    from tests.support.ranks import Ranks

    started = {}
    yield lambda size: started.get(size) or started.setdefault(size, Ranks(size))
    for each in started.values():
        each.close()


@pytest.fixture
def tasks(tmp_path):
    from tests.support import tiny

    (tmp_path / "tasks.jsonl").write_text(tiny.tasks_text())
    return "tasks.jsonl"
