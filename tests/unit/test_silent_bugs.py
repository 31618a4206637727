import pytest

from tests.silent_bugs import BUGS, SOURCE
from tests.support.needs import ROOT


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.name)
def test_each_bug_can_still_be_put_in_and_its_test_exists(bug):
    assert (SOURCE / bug.file).read_text().count(bug.right) == 1
    file, _, name = bug.test.partition("[")[0].partition("::")
    assert f"def {name}" in (ROOT / file).read_text()
