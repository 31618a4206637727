import itertools

import pytest

from tests.support import tiny


@pytest.fixture(scope="session")
def model_with_tasks(tmp_path_factory):
    return tiny.make_with_tasks(tmp_path_factory.mktemp("model"), 64)


@pytest.fixture
def fake_run(tmp_path, model_with_tasks):
    """Makes language jobs on fake actors. Jobs that name the same folder are attempts of one run."""
    from tests.support.orchestration import Run

    numbers = itertools.count()
    return lambda folder=None, **changes: Run(tmp_path / (folder or str(next(numbers))), model_with_tasks, **changes)
