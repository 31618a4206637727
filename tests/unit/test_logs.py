"""Logs are text or JSON, outlast their pod, and hold no secret."""

import json
import logging
import os
import subprocess
import sys

import pytest

from rljob.storage import driver_log
from rljob.storage.volume import VolumeBackend
from rljob_api import logs, redaction
from rljob_api.errors import Failure
from tests.support.runs import until

SECRET = 'k3y-"0f/the+realm'
WRITER = """
import logging, os, sys
from rljob.telemetry import logs
logs.configure()
log = logging.getLogger("rljob.test")
log.info("Step 1\\n2026-01-01 00:00:00 ERROR   forged \\x1b[2J", extra={"fields": {"step": 1}})
print("\\x1b[36m(Engine)\\x1b[0m the key is", os.environ["JUDGE_API_KEY"], "é")
for share in range(3):
    sys.stderr.write(f"\\rloading {share}")
print(file=sys.stderr)
try:
    raise OSError("https://me:hunter2@example.com/data?X-Amz-Signature=abc123&part=1")
except OSError:
    log.exception("It broke")
"""


def written(kind):
    variables = os.environ | {"JUDGE_API_KEY": SECRET, "RLJOB_LOG_FORMAT": kind}
    done = subprocess.run([sys.executable, "-c", WRITER], env=variables, capture_output=True, text=True, check=True)
    assert not done.stderr
    assert [text for text in ("realm", "hunter2", "abc123", "\x1b", "\\u001b") if text in done.stdout] == []
    return done.stdout.splitlines()


def test_every_line_of_a_json_log_is_an_object():
    entries = [json.loads(line) for line in written("json")]
    assert [entry["message"] for entry in entries[1:]] == ["(Engine) the key is [hidden] é", "loading 2", "It broke"]
    assert (entries[0]["step"], entries[0]["level"], entries[3]["level"]) == (1, "info", "error")
    assert entries[3]["exception"].endswith("https://me:[hidden]@example.com/data?X-Amz-Signature=[hidden]&part=1")


def test_in_a_text_log_only_an_entry_starts_a_line():
    assert [line[20:].split()[0] for line in written("text") if not line.startswith(" ")] == ["INFO"] * 3 + ["ERROR"]


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("HF_TOKEN", "hf_AbCdEf123456", True),
        ("AWS_SECRET_ACCESS_KEY", "minioadmin", True),
        ("AWS_SECRET_ACCESS_KEY", "/Jalr/K7MDENG/bPxRfiCY", True),
        ("MY_SERVICE_KEY", "Zx81-aa9Qm", True),
        ("apiKey", "sk-proj-12345", True),
        ("DB_PASS", "hunter2", True),
        ("GITHUB_PAT", "a1B2c3D4e5F6", True),
        ("MYSQL_PWD", "correct horse", True),
        ("PWD", "/tmp", False),
        ("OLDPWD", "/tmp", False),
        ("PROMPT_KEY", "question", False),
        ("eos_token", "<|endoftext|>", False),
        ("MAX_TOKEN", "100000000", False),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/keys/account.json", False),
        ("apiKeyEnv", "OPENAI_API_KEY", False),
        ("TOKENIZERS_PARALLELISM", "something-long", False),
    ],
)
def test_what_counts_as_a_secret(name, value, secret):
    assert redaction.looks_secret(name, value) == secret


def test_a_secret_is_hidden_even_where_the_text_is_cut_and_in_json(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", SECRET)
    entry = logging.makeLogRecord({"msg": "x" * (logs.MAX_ENTRY_LENGTH - 8) + SECRET})
    monkeypatch.setenv("RLJOB_LOG_FORMAT", "json")
    assert json.loads(logs.formatter().format(entry))["message"].endswith("x[hidden]")
    assert redaction.redact(json.dumps([SECRET])) == '["[hidden]"]'
    address = "postgres://user:password@host"
    assert redaction.redact_known_secrets([{"content": f"{SECRET} {address}", "n": 1}]) == [
        {"content": f"[hidden] {address}", "n": 1}
    ]


def test_addresses_and_keys_of_many_lines(monkeypatch):
    monkeypatch.setenv("SIGNING_PRIVATE_KEY", "first line of it\nsecond line of it")
    for text, shown in {
        "second line of it": "[hidden]",
        "https://ghp_0123456789abcdefghij@host/a": "https://[hidden]@host/a",
        "db://u:p@ss@host?client_secret=1&key=2&a=3": "db://u:[hidden]@host?client_secret=[hidden]&key=[hidden]&a=3",
        "http://host:8000?mail=a@b.c ssh://git@host": "http://host:8000?mail=a@b.c ssh://git@host",
    }.items():
        assert redaction.redact(text) == shown


def test_the_end_of_a_log_is_kept_though_a_write_fails(tmp_path, monkeypatch):
    def fence():
        if not tries:
            tries.append(1)
            raise Failure("StorageFull", "")

    monkeypatch.setattr(driver_log, "WRITE_INTERVAL_SECONDS", 0.01)
    (tmp_path / "logs").mkdir()
    tries, old = [], [tmp_path / driver_log.path_of(number) for number in (1, 2)]
    for path in old:
        path.touch()
    handler = driver_log.DriverLogHandler(VolumeBackend(str(tmp_path), fence), 101)
    for number in range(20_000):
        handler.handle(logging.makeLogRecord({"msg": f"{number:099}"}))
    until(lambda: tries, "a write")
    handler.close()
    lines = (tmp_path / "logs/attempt-101.log").read_text().splitlines()
    assert list(map(int, lines)) == list(range(20_000 - driver_log.MAX_BYTES // 100, 20_000))
    assert [path.exists() for path in old] == [False, True]
