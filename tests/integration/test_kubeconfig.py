"""The command line goes to the cluster that kubectl goes to."""

import json
import subprocess

import pytest
import yaml

from rljob_api.errors import Refusal
from rljob_cli import kubeconfig
from rljob_cli.cluster import KubeClient
from tests.support import needs


def written(name, current=None, server=None, **user):
    return yaml.safe_dump(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name if current is None else current,
            "clusters": [{"name": name, "cluster": {"server": f"https://127.0.0.1:1/{server or name}"}}],
            "users": [{"name": name, "user": user or {"token": f"token-of-{name}"}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": f"in-{name}"}}],
        }
    )


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kubeconfig, "POD_NAMESPACE", tmp_path / "namespace")
    for name, content in {
        "one": written("one").encode(),
        "two": written("two").encode(),
        "also-one": written("one", server="elsewhere").encode(),
        "undecided": written("two", current="").encode(),
        "switch": b"current-context: two\nclusters: null\n",
        "empty": b"",
        "notepad": written("one").replace("\n", "\r\n").encode("utf-8-sig"),
        "powershell": written("one").encode("utf-16"),
        "broken": b"users:\n- user: {token: hunter2\n",
        "list": b"- one\n",
    }.items():
        (tmp_path / name).write_bytes(content)


def reached(cluster):
    url, headers = cluster.prepare_request("GET", "", {})
    return url, dict(headers)["authorization"], cluster.namespace


@pytest.mark.parametrize(
    ("paths", "context"),
    [
        ("one:two", None),
        ("two:one", None),
        ("one:two", "two"),
        ("one:also-one", None),
        ("one:undecided", None),
        ("undecided:one", None),
        ("switch:one:two", None),
        ("empty:absent::one", None),
        ("notepad", None),
        ("powershell", None),
    ],
)
def test_files_are_merged_as_kubectl_merges_them(monkeypatch, paths, context):
    monkeypatch.setenv("KUBECONFIG", paths)
    view = ["kubectl", "config", "view", "--minify", "--raw", "-o", "json", f"--context={context or ''}"]
    its = json.loads(subprocess.check_output([needs.ROOT / "tests/rig/tools", *view]))
    assert reached(KubeClient(None, context, None)) == (
        its["clusters"][0]["cluster"]["server"],
        f"Bearer {its['users'][0]['user']['token']}",
        its["contexts"][0]["context"]["namespace"],
    )


def test_the_option_wins_over_the_variable_and_paths_start_at_their_own_file(tmp_path, monkeypatch):
    (tmp_path / ".kube").mkdir()
    (tmp_path / ".kube/token").write_text("beside")
    (tmp_path / ".kube/config").write_text(written("home", tokenFile="token"))
    monkeypatch.setenv("HOME", str(tmp_path))
    for paths in ("", "empty:.kube/config:one"):
        monkeypatch.setenv("KUBECONFIG", paths)
        assert reached(KubeClient(None, None, None)) == ("https://127.0.0.1:1/home", "Bearer beside", "in-home")
        assert reached(KubeClient(tmp_path / "two", None, "mine"))[1:] == ("Bearer token-of-two", "mine")


@pytest.mark.parametrize(
    ("paths", "context", "phrase"),
    [
        ("absent", None, "there is no kubeconfig at absent"),
        ("undecided", None, "undecided has no current context. Give --context one of: two."),
        ("one:two", "three", "has no context three. Give --context one of: one, two."),
        ("one:broken", None, "broken is malformed at line 3."),
        ("list", None, "list is malformed."),
        (".", None, "cannot be read: Is a directory"),
    ],
)
def test_what_names_no_cluster_is_refused_without_showing_a_token(monkeypatch, paths, context, phrase):
    monkeypatch.setenv("KUBECONFIG", paths)
    with pytest.raises(Refusal) as refused:
        KubeClient(None, context, None)
    assert phrase in refused.value.message and "hunter2" not in refused.value.message


def test_a_pods_own_cluster_is_used_only_where_no_other_is_named(tmp_path, monkeypatch):
    (tmp_path / "namespace").write_text("the-pods")
    monkeypatch.setattr(kubeconfig.config, "load_incluster_config", lambda configuration: None)
    monkeypatch.setenv("KUBECONFIG", "absent")
    assert KubeClient(None, None, None).namespace == "the-pods"
    monkeypatch.setenv("KUBECONFIG", "switch:one")
    with pytest.raises(Refusal, match="no context two"):
        KubeClient(None, None, None)


@pytest.mark.parametrize("setting", [{"as": "a\r\nb: c"}, {"as": ["a"]}, {"as": "a", "as-groups": "viewers"}])
def test_an_impersonation_that_cannot_be_sent_is_refused(tmp_path, setting):
    (tmp_path / "other").write_text(written("admin", token="t", **setting))
    with pytest.raises(Refusal, match="to act as"):
        KubeClient(tmp_path / "other", None, None)
