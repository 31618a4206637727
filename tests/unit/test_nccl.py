"""NCCL's log, and the limit on locked memory."""

import os
import subprocess
import sys

import pytest

from rljob import machine, nccl
from rljob_api.errors import Refusal
from tests.support import needs

LOG = """\
pod:1:2 [0] NCCL INFO NET/IB : No device found.
pod:1:2 [0] NCCL INFO Using network Socket

[2026-01-01 00:00:00] pod:1:3 [0] misc/ibvwrap.cc:167 NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory
[2026-01-01 00:00:01] pod:1:3 [0] misc/ibvwrap.cc:167 NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory
pod:1:3 [0] NCCL INFO transport/net_ib.cc:1 -> 2
"""


def test_the_transport_and_the_warnings_are_read_from_nccls_log(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder = nccl.capture_log()
    assert (nccl.transport(folder), nccl.warnings(folder), nccl.capture_log()) == (None, [], folder)
    with open(os.environ["NCCL_DEBUG_FILE"].replace("%p", "7"), "w") as file:
        file.write(LOG)
    assert nccl.transport(folder) == "Socket"
    assert nccl.warnings(folder) == ["Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"]


def test_a_log_that_the_user_asked_for_is_left_alone(monkeypatch):
    monkeypatch.setattr(os, "environ", {"NCCL_DEBUG": "WARN"})
    assert (nccl.capture_log(), os.environ) == (None, {"NCCL_DEBUG": "WARN"})


@pytest.mark.parametrize(
    ("devices", "variables", "capable", "expected"),
    [
        (True, {}, False, "65536"),
        (False, {}, False, "None"),
        (True, {"NCCL_IB_DISABLE": "1"}, False, "None"),
        (True, {}, True, "None"),
    ],
)
def test_a_low_limit_counts_where_infiniband_would_be_used(tmp_path, devices, variables, capable, expected):
    if capable and not nccl.may_lock_any_memory():
        needs.missing("this test needs IPC_LOCK")
    if devices:
        (tmp_path / "uverbs0").touch()
    script = (
        "import resource; from rljob import nccl; resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, 65536));"
        f"nccl.RDMA_DEVICES = '{tmp_path}/uverbs*'; nccl.raise_lock_limit(); print(nccl.lock_limit_too_low())"
    )
    drop = ["setpriv", "--bounding-set=-ipc_lock"] if nccl.may_lock_any_memory() and not capable else []
    output = subprocess.check_output([*drop, sys.executable, "-c", script], env=os.environ | variables, text=True)
    assert output.strip() == expected


def test_a_low_limit_is_refused_only_between_nodes():
    def member(node, limit):
        return machine.Machine(node, 1, 1, True, low_lock_limit=limit)

    machine.require_lockable_memory([member("a", 65536), member("a", 65536)])
    machine.require_lockable_memory([member("a", None), member("b", None)])
    with pytest.raises(Refusal, match=r"only 64 KiB.*LimitMEMLOCK=infinity"):
        machine.require_lockable_memory([member("a", None), member("b", 65536)])
