"""Secrets are told from settings, in a spec and among files."""

import asyncio
import json

import pytest

from rljob.envs.dataset.scoring import ADAPTER
from rljob.envs.dataset.sources import redact_url
from rljob.usercode import content
from rljob.usercode.base import CodeLocation, UserCodeError
from rljob.usercode.pool import UserCodePool
from rljob_api import credentials, variables
from rljob_api.errors import Refusal
from rljob_api.spec_secrets import find_secrets, redacted_paths, without_secrets

SECRET = "Zq7x9Wk2"
PRIVATE_KEY = "-----BEGIN PRIVATE KEY-----\nMIIE\n-----END PRIVATE KEY-----\n"


def with_config(config):
    return {"environments": [{"dataset": {"rewards": [{"config": config}]}}]}


@pytest.mark.parametrize(
    "spec",
    [
        *(
            with_config({"db": {name: SECRET}})
            for name in [
                "password",
                "DB_PASS",
                "pwd",
                "apiKey",
                "key",
                "token",
                "GITHUB_PAT",
                "clientSecret",
                "api_key_2",
                "PGPASSWORD",
            ]
        ),
        *(
            with_config({"setting": text})
            for text in (
                f"https://me:{SECRET}@host/a",
                f"https://me:a#b@{SECRET}@host/a",
                f"https://{SECRET}@host/a",
                f"https://{SECRET}:x-oauth-basic@host/a",
                f"https://host/a?b=1&token={SECRET}",
                f"redis://:{SECRET}@host",
                f"host=db password={SECRET} user=me",
                f"Server=db;Pwd={SECRET};",
                f"me:{SECRET}@tcp(db:3306)/a",
                f"Bearer {SECRET}",
                f'{{"password": "{SECRET}"}}',
                f"hf_{SECRET * 4}",
                PRIVATE_KEY.replace("MIIE", SECRET),
            )
        ),
        with_config({"headers": {"Authorization": f"Basic {SECRET}", "Cookie": f"a={SECRET}", "X-Api-Key": SECRET}}),
        with_config({"headers": [["Authorization", SECRET], {"name": "X-Auth", "value": SECRET}, f"Cookie: {SECRET}"]}),
        with_config({"auth": ["me", SECRET], "cookies": {"sid": SECRET}, "apiKeys": [SECRET]}),
        {"entrypoint": {"command": ["x", f"--api-key={SECRET}", "--token", SECRET, f"a.wandb_key={SECRET}"]}},
        {"entrypoint": {"command": ["curl", "-u", f"me:{SECRET}", f"--env=HF_TOKEN={SECRET}"]}},
        {"agent": {"env": {"NPM_TOKEN": SECRET}, "setup": [{"command": f"curl -H 'X-Api-Key: {SECRET}' a"}]}},
        {"agent": {"setup": [{"command": f"export A_TOKEN='{SECRET}' && login --password {SECRET}"}]}},
        {"inference": {"engineArgs": {"hf_token": SECRET}}, "model": {"chatTemplateArgs": {"apiKey": SECRET}}},
        {"tracking": {"mlflow": {"uri": f"https://me:{SECRET}@host"}}},
    ],
)
def test_a_secret_is_taken_out(spec):
    cleaned = without_secrets(spec)
    assert SECRET not in json.dumps(cleaned)
    assert redacted_paths(cleaned)
    assert without_secrets(cleaned) == cleaned
    assert any(SECRET in found for found in find_secrets(spec))


@pytest.mark.parametrize("password", ["abc", 1234, "postgres"])
def test_a_weak_password_is_a_secret_too(password):
    cleaned = without_secrets(with_config({"password": password}))
    assert redacted_paths(cleaned) == ["spec.environments[0].dataset.rewards[0].config.password"]


def test_settings_stay():
    config = {
        "eos_token": "</s>",
        "stop_token": "END_OF_TURN1",
        "key": "position",
        "choice": {"key": "firstThatFits"},
        "sort_key": "a1b2c3",
        "max_tokens": 100,
        "secret": 42,
        "first_pass": "greedy",
        "apiKeyEnv": "OPENAI_API_KEY",
        "credentials": "keys/account.json",
        "password": {"fromEnv": "DB"},
        "prompt": "Say password=abc.",
        "words": ["password", "token"],
        "url": "http://host:8000/v1?api-version=1 ssh://git@host abfs://box@account/a",
    }
    spec = with_config(config) | {
        "entrypoint": {"command": ["x", "--max-tokens", "9", "--token", "$HF_TOKEN", "--key=answer", "-u", "a.py"]},
        "pod": {"imagePullSecrets": [{"name": "registry1"}]},
        "systemPrompt": "Use https://me:pw@host.",
    }
    assert without_secrets(spec) == spec


def test_a_variable_is_filled_in_at_any_depth_or_refused_by_name(monkeypatch):
    config = {"a": [{"b": {"fromEnv": "RLJOB_TEST_DB"}}], "own": {"fromEnv": "X", "other": 1}}
    with pytest.raises(Refusal, match=r"rewards\[0\].config.a\[0\].b names the variable RLJOB_TEST_DB"):
        variables.require_set(with_config(config))
    monkeypatch.setenv("RLJOB_TEST_DB", SECRET)
    assert variables.substitute(config) == config | {"a": [{"b": SECRET}]}


@pytest.mark.parametrize(
    ("name", "content", "is_credential"),
    [
        ("project-1234.json", json.dumps({"type": "service_account", "private_key": PRIVATE_KEY}), True),
        ("client.pem", PRIVATE_KEY, True),
        ("openai.key", SECRET, True),
        ("id_rsa", "a", True),
        ("credentials", "a", True),
        ("hf_token.txt", "a", True),
        ("token", "a", True),
        ("prod.env", "A=1", True),
        ("secrets.yaml", "a: b", True),
        ("netrc", "machine a", True),
        ("cluster.yaml", "kind: Config\nusers: []", True),
        ("db.ini", "[db]\npassword = abc\n", True),
        ("job.yaml", "{apiVersion: a, kind: RLJob, spec: {network: {config: {password: abc}}}}", True),
        ("job.yaml", "env:\n  - name: DB_PASS\n    value: abc\n", True),
        ("job.yaml", "config:\n  auth: [me, abc]\n  headers:\n    Authorization: Basic abc\n", True),
        ("job.yaml", "config:\n  password: {fromEnv: DB}\n  key: position\n", False),
        ("credentials.py", f'API_KEY = "{SECRET}"', True),
        ("credentials.py", 'API_KEY = os.environ["A"]', False),
        ("job.yaml", "{apiVersion: a, kind: RLJob, spec: {pod: {imagePullSecrets: [{name: a}]}}}", False),
        ("ca.pem", "-----BEGIN CERTIFICATE-----", False),
        ("id_rsa.pub", "ssh-rsa AAAA", False),
        ("answers.key", "A B C", False),
        ("tokens.txt", "a\nb", False),
        ("special_tokens_map.json", '{"eos_token": "</s>"}', False),
        ("env.yaml", "size: 4", False),
        ("tasks.json", '[{"password": "abc"}]', False),
    ],
)
def test_what_counts_as_a_credential_file(tmp_path, name, content, is_credential):
    (tmp_path / name).write_text(content)
    assert credentials.is_credential(tmp_path / name) == is_credential


def test_a_process_of_users_code_gets_the_variable_and_hides_it(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("RLJOB_TEST_DB", SECRET)
    (tmp_path / "mine.py").write_text("def score(db):\n    print(db)\n    raise OSError(f'{len(db)} {db}')\n")
    settings = {"config": {"db": {"fromEnv": "RLJOB_TEST_DB"}}, "batch": False}

    async def score():
        pool = UserCodePool("mine:score", ADAPTER, settings, CodeLocation(tmp_path), 1, 60)
        try:
            await pool.call("score", 60, packed=content.pack({"row": {}}), completion="")
        finally:
            pool.close()

    with pytest.raises(UserCodeError, match=r"OSError: 8 \[hidden\]"):
        asyncio.run(score())
    assert capfd.readouterr().err == "[hidden]\n"


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("https://token@host/a.jsonl?sig=1", "https://host/a.jsonl"),
        ("sftp://me:p@ss@host/a.jsonl", "sftp://host/a.jsonl"),
        ("abfs://box@account/a.jsonl", "abfs://box@account/a.jsonl"),
        ("hf://datasets/org/set@main/a.jsonl", "hf://datasets/org/set@main/a.jsonl"),
    ],
)
def test_a_data_sets_address_is_shown_without_its_token(address, expected):
    assert redact_url(address) == expected
