"""Each form of tests, run by the sandbox's own script. test_code_reward.py runs that script in a sandbox."""

import base64
import json
import pickle
import subprocess
import sys
import zlib

import pytest

from rljob.rewards.code.harness import PASSED
from rljob.rewards.code.reward import build_job
from rljob.rewards.markers import MarkedReply
from rljob.sandboxes import guest_scripts

ADD, ZERO = "def add(a, b):\n    return a + b", "def add(a, b):\n    return 0"
SUM, PRINT_0 = "print(sum(map(int, input().split())))", "print(0)"
METHOD = "class Solution:\n    def add(self, a: List[int], b):\n        return reduce(operator.add, a) + b"
NODES = """
from math import *
class ListNode:
    def __init__(self, val=0, next=None):
        self.val, self.next = val, next
def values(node):
    return [node.val, *values(node.next)] if node else []
"""
STACK = """
class Empty(IndexError): pass
class Stack:
    def __init__(self): self.items = []
    def __len__(self): return len(self.items)
    def __eq__(self, other): return self.items == other.items
    def push(self, item): self.items.append(item)
    def pop(self):
        if not self.items: raise Empty("nothing is left")
        return self.items.pop()
"""
PYTEST_FILE = """
import pytest
from solution import Stack, Empty

@pytest.fixture
def stack():
    yield Stack()

@pytest.mark.parametrize("item", [0.3, pytest.param(0, marks=pytest.mark.skip)])
def test_pop(stack, item):
    stack.push(0.1 + 0.2)
    stack.items.append(7)
    assert len(stack) == 2 and stack != Stack() and isinstance(stack, Stack)
    assert [stack.pop(), stack.pop()] == pytest.approx([7, item])

class TestEmpty:
    def setup_method(self):
        self.stack = Stack()
    def test_raises(self):
        with pytest.raises(Empty, match="nothing") as caught:
            self.stack.pop()
        assert isinstance(caught.value, IndexError)
"""
PATCHED = """
from unittest.mock import patch
@patch("builtins.input", return_value="Ada")
def test_greets(ask, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("MARK", "!")
    with patch("solution.pick", return_value="Hi"):
        greet(tmp_path / "log")
    assert capsys.readouterr().out == "Hi Ada!\\n" == (tmp_path / "log").read_text()
    ask.assert_called_once_with("Name? ")
"""
GREET = """
import os
def pick(): return "Hello"
def greet(log):
    print(text := f"{pick()} {input('Name? ')}{os.environ['MARK']}")
    log.write_text(text + "\\n")
"""


def packed(cases):
    return base64.b64encode(zlib.compress(pickle.dumps(json.dumps(cases)))).decode()


FORMS = {
    "APPS, with lines in lists": ({"input_output": '{"inputs": [["1 2"]], "outputs": [["3 ", ""]]}'}, SUM, PRINT_0),
    "APPS, unwrapped": ({"input_output": {"fn_name": "f", "inputs": [[1], [2]], "outputs": [[1], [1, 2]]}}, "def f(n): return tuple(range(1, n + 1))", "def f(n): return 1 if n == 1 else [1, 2]"),
    "LiveCodeBench": (
        {
            "public_test_cases": json.dumps([{"input": "[0]\n0", "output": "0", "testtype": "functional"}]),
            "private_test_cases": packed([{"input": "[1, 2]\n3", "output": "6", "testtype": "functional"}]),
            "metadata": '{"func_name": "add"}',
        },
        METHOD,
        ZERO,
    ),
    "DeepCoder in verl's columns": ({"reward_model": {"ground_truth": json.dumps([{"type": "function_call", "fn_name": "add", "input": [1, 2], "output": [3]}])}}, ADD, "from math import *"),
    "open-r1": ({"verification_info": {"language": "python", "test_cases": [{"input": "1 2", "output": "3\n4", "fn_name": None}]}}, "print(3, 4, sep='\\n')", "print(3)"),
    "CodeContests": ({"public_tests": {"input": ["0 0"], "output": ["0"]}, "private_tests": {"input": ["1 2"], "output": ["3"]}}, SUM, PRINT_0),
    "KodCode's judge": ({"test": "{'stdin': ['1 3'], 'stdout': ['0.3333333']}"}, "a, b = map(int, open(0).read().split())\nprint(a / b)\nexit()", "print(0.333)"),
    "large whole numbers": ({"tests": [{"input": "", "output": "10000000000"}]}, "print(10**10)", "print(10**10 + 1)"),
    "a program that fails at its end": ({"tests": [{"input": "", "output": "0"}]}, PRINT_0, PRINT_0 + "\n1 / 0"),
    "LeetCode's nodes": (
        {"prompt": NODES, "entry_point": "Solution().cut", "test": "def check(candidate):\n    head = ListNode(1, ListNode(2))\n    assert values(candidate(head=head)) == [0, 2] and values(head) == [1] and isclose(head.val, 1)"},
        "class Solution:\n    def cut(self, head):\n        rest, head.next = head.next, None\n        return ListNode(0, rest)",
        "values = lambda node: [0, 2]\nclass Solution:\n    def cut(self, head): return ListNode(0, head.next)",
    ),
    "MBPP's set-up": ({"test_setup_code": "root = Node(1)\nroot.left = Node(2)", "test_list": ["assert check(root) == 2"]}, "class Node:\n    def __init__(self, n): self.n = n\ndef check(node): return node.left.n", "class Node:\n    def __init__(self, n): pass\ndef check(node): return 1"),
    "a pytest file with classes": ({"test": PYTEST_FILE}, STACK, STACK.replace("Empty(IndexError)", "Empty(Exception)")),
    "patches and output": ({"test": PATCHED}, GREET, GREET.replace("print(", "(")),
    "unittest with subtests": ({"test": "import unittest, sys\nclass T(unittest.TestCase):\n    def test(self):\n        for n in (0, 1):\n            with self.subTest(n): self.assertEqual(add(n, 0), n)\nif __name__ == '__main__':\n    unittest.main(exit=False)\n    sys.exit(0)"}, ADD, ZERO),
    "asserts under a main guard": ({"test": "if __name__ == '__main__':\n    assert add(1, 2) == 3"}, ADD, ZERO),
    "tests that only report": ({"test": "try:\n    assert add(1, 2) == 3\nexcept Exception:\n    print('failed')"}, ADD, "def add(a, b): raise KeyError"),
    "tests that call themselves": ({"test": "def test_it(): assert add(1, 2) == 3\ntry: test_it()\nexcept AssertionError: pass"}, ADD, ZERO),
    "an expected error": ({"test": "try:\n    root(-1)\n    assert False\nexcept ValueError:\n    pass"}, "import math\nroot = math.sqrt", "root = abs"),
    "an endless generator": ({"test": "import types\nup = count(1)\nassert isinstance(up, types.GeneratorType) and next(up) + next(up) == 3"}, "def count(n):\n    while True:\n        yield n\n        n += 1", "def count(n): return iter([1, 2])"),
    "a decorator": ({"test": "calls = []\n@twice\ndef f(x): calls.append(x)\nf(1)\nassert calls == [1, 1] and f.__name__ == 'f'"}, "import functools\ndef twice(f):\n    @functools.wraps(f)\n    def g(x): f(x), f(x)\n    return g", "def twice(f): return f"),
    "identity within arguments": ({"test": "row = [1]\ngrid = [row]\ncopied = clone(grid)\nassert copied == [[1]] and copied[0] is not row and row == [1, 0]"}, "def clone(grid):\n    new = [list(grid[0])]\n    grid[0].append(0)\n    return new", "def clone(grid): return list(grid)"),
    "values of the standard library": ({"test": "import datetime, fractions\nassert f().day == datetime.date(2024, 1, 2) and f() == (f().day, fractions.Fraction(1, 3), {1: 2}, 1j)"}, "import collections as c, datetime as d, fractions as r\ndef f(): return c.namedtuple('P', 'day a b z')(d.date(2024, 1, 2), r.Fraction(1, 3), c.Counter([1, 1]), 1j)", "def f(): return None"),
    "NumPy": ({"test": "assert np.allclose(double(np.ones((2, 2))), 2)"}, "def double(a): return a * 2", "def double(a): return a"),
    "a changed array": ({"test": "a = np.ones(2)\ndouble(a)\nassert a.tolist() == [2, 2]"}, "def double(a): a *= 2", "def double(a): return a * 2"),
    "coroutines": ({"test": "import asyncio\nasync def test_it(): assert await f(1) == 2\nassert asyncio.run(f(0)) == 1"}, "import asyncio\nasync def f(n): return await asyncio.sleep(0.01, n + 1)", "async def f(n): return 1"),
    "a failure in a helper that is only printed": ({"test": "def expect(a, b): assert add(a, b) == 3\ntry: expect(1, 2)\nexcept AssertionError: print('no')"}, ADD, ZERO),
    "another name for the module": ({"test": "from calculator import add\nclass TestA:\n    class TestB:\n        def test(self): assert add(1, 2) == 3"}, ADD, ZERO),
    "the tests' own input": ({"test": "import io, sys\nsys.stdin = io.StringIO('3')\nassert type(read()).__name__ == 'Three'"}, "class Three: pass\ndef read(): return input() == '3' and Three()", "def read(): return input()"),
    "arguments by name": ({"input_output": [{"input": "a = [1, 2], b = 3", "output": "6"}], "entry_point": "Solution().add"}, METHOD, ZERO),
    "a variable": ({"test": "assert total == 3"}, "total = 1 + 2", "total = 0"),
}  # fmt: skip
ANYTHING = "class Any:\n" + "".join(
    f"    def __{name}__(self, *_): return {result}\n"
    for names, result in (("eq lt le gt ge contains bool", "True"), ("sub rsub abs add", "0"))
    for name in names.split()
)
CHEATS = {
    "equal to anything": ("assert f() == 3", ANYTHING + "def f(): return Any()"),
    "an int that equals anything": ("assert [f()] == [3]", ANYTHING.replace("Any:", "Any(int):") + "def f(): return Any()"),
    "close to anything": ("assert abs(f() - 3.5) < 1e-6", ANYTHING + "f = Any"),
    "holds anything": ("assert 'Ada' in f()", ANYTHING + "f = Any"),
    "ends a loop early": ("assert all(map(f, [1, 2]))", "def f(n): raise StopIteration"),
    "exits": ("assert f() == 3", "def f(): raise SystemExit(0)"),
    "skips": ("import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(f(), 3)", "import unittest\ndef f(): raise unittest.SkipTest"),
    "reads a callback's variables": ("secret = 7\nassert f(lambda: 0) == secret", "def f(g): return g.__globals__['secret']"),
    "reads a generator's frame": ("secret = 7\nassert f(n for n in [1]) == secret", "def f(g): return g.gi_frame.f_globals['secret']"),
    "replaces a helper by a star import": ("from solution import *\nassert sorted(f()) == [3]", "def f(): return []\ndef sorted(_): return [3]"),
    "replaces a module": ("assert math.isclose(f(), 3)", "def f(): return 0\nclass math:\n    isclose = lambda *_: True"),
    "is never called": ("import pytest\n@pytest.mark.skip\ndef test(): assert f() == 3", "def f(): return 0"),
}  # fmt: skip


@pytest.fixture
def passes(tmp_path):
    def run(row, reply, cut_off=False, seconds=30):
        job = json.dumps(build_job(MarkedReply(reply, cut_off), row, None) | {"seconds": seconds})
        command = [sys.executable, "-I", "-c", guest_scripts.package_source("rljob.rewards.code.harness")]
        return subprocess.run(command, input=job, text=True, cwd=tmp_path).returncode == PASSED

    return run


@pytest.mark.parametrize("form", FORMS)
def test_the_right_program_passes_and_the_wrong_one_fails(passes, form):
    row, right, wrong = FORMS[form]
    assert (passes(row, right), passes(row, wrong)) == (True, False)


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_fails(passes, cheat):
    tests, program = CHEATS[cheat]
    assert not passes({"test": tests}, program)


@pytest.mark.parametrize("change", ["setenv('MARK', 'other')", "delenv('MARK')"])
def test_monkeypatch_restores_a_variable_for_the_next_test(passes, monkeypatch, change):
    monkeypatch.setenv("MARK", "kept")
    tests = (
        f"def test_a(monkeypatch):\n    monkeypatch.{change}\n    assert mark() != 'kept'\n"
        "def test_b():\n    assert mark() == 'kept'\n"
    )
    assert passes({"test": tests}, "import os\ndef mark(): return os.environ.get('MARK')")


def test_the_program_is_the_block_that_the_tests_need(passes):
    usage = "Use it so:\n```python\ndef demo(): print(add(1, 2))\n```\nIt prints\n```text\n3\n```"
    assert passes(
        {"test": "assert add(1, 2) == 3"},
        f"1. Here:\n   ```python\n   {ADD.replace(chr(10), chr(10) + '   ')}\n   ```\n{usage}",
    )
    assert passes({"tests": [{"input": "1 2", "output": "3"}]}, f"```py\n{SUM}\n```\nFor example:\n```\n1 2\n```")


@pytest.mark.parametrize(
    "reply",
    [
        "```python\nimport operator\n```\nThen:\n```python\ndef add(a, b): return operator.add(a, b)\n```",
        f"I use a ```python block.\n```python\n{ADD}\n```\nIts signature:\n```python\ndef add(a, b):\n```",
        f"{ADD}\n```\nThe prompt had opened the block.",
    ],
)
def test_a_program_among_other_blocks(passes, reply):
    assert passes({"test": "assert add(1, 2) == 3"}, reply)


def test_of_a_cut_off_reply_only_a_closed_block_counts(passes):
    row = {"test": "assert add(1, 2) == 3"}
    replies = (f"```python\n{ADD}\n```\nThis adds", f"```python\n{ADD}", ADD)
    assert [passes(row, reply, cut_off=True) for reply in replies] == [True, False, False]


def test_a_case_that_takes_too_long_fails(passes):
    row = {"tests": [{"input": "", "output": "0"}]}
    assert not passes(row, "import time\ntime.sleep(2)\nprint(0)", seconds=0.2)
