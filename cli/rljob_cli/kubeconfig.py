"""Finds the cluster, the user and the namespace that kubectl would use."""

import os
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import yaml
from kubernetes import client, config
from kubernetes.config.kube_config import ConfigNode, KubeConfigLoader, KubeConfigMerger

from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
LISTS = ("clusters", "contexts", "users")
Headers = list[tuple[str, str]]


class Access(NamedTuple):
    configuration: Any
    namespace: str | None
    impersonation: Headers


class _Files(KubeConfigMerger):  # type: ignore[misc]
    """The library's own takes the last file's current context, and fails on a file that is empty or in UTF-16."""

    config_merged: Any

    def load_config(self, path: str) -> None:
        try:
            content = yaml.load(Path(path).read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or {}
            if self.config_merged is None:
                self.config_merged = ConfigNode(path, {kind: [] for kind in LISTS}, path)
            for kind in LISTS:
                self._merge(kind, content.get(kind) or [], path)
        except OSError as error:
            raise Refusal(Reason.NO_CLUSTER, f"The kubeconfig {path} cannot be read: {error.strerror}.") from None
        except (yaml.YAMLError, AttributeError, TypeError, KeyError) as error:
            # Only the line's number, since the line may hold a token.
            where = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
            raise Refusal(Reason.NO_CLUSTER, f"The kubeconfig {path} is not as kubectl writes one{where}.") from None
        self.config_files[path] = content

    @property
    def current_context(self) -> str | None:
        return next(filter(None, (each.get("current-context") for each in self.config_files.values())), None)


def load_kubeconfig(file: Path | None, context: str | None) -> Access:
    paths = str(file or os.environ.get("KUBECONFIG") or "~/.kube/config")
    files, configuration = _Files(paths), client.Configuration()
    context = context or files.current_context
    try:
        if not (file or context) and POD_NAMESPACE.exists():
            config.load_incluster_config(configuration)
            return Access(configuration, POD_NAMESPACE.read_text(), [])
        if not files.paths:
            raise Refusal(Reason.NO_CLUSTER, f"No cluster is set up: there is no kubeconfig at {paths}.")
        names = [each["name"] for each in files.config.value["contexts"]]
        if context not in names:
            lack = f"no context {context}" if context else "no current context"
            choice = f" Give --context one of: {', '.join(map(str, names[:20]))}." if names else ""
            raise Refusal(Reason.NO_CLUSTER, f"No cluster is set up: {paths} has {lack}.{choice}")
        loader = KubeConfigLoader(files.config, context, config_base_path=None, config_persister=files.save_changes)
        loader.load_and_set(configuration)
        chosen = loader.current_context["context"]
        user = files.config["users"].get_with_name(chosen.get("user"), safe=True)
        return Access(configuration, chosen.get("namespace"), _impersonation(user and user.safe_get("user")))
    except (config.ConfigException, TypeError, KeyError, ValueError, OSError) as error:
        raise Refusal(Reason.NO_CLUSTER, f"The kubeconfig cannot be used: {error}") from None


def _impersonation(user: Json | None) -> Headers:
    """The library ignores these settings, and would act with all of the user's own rights."""
    user = user or {}
    acting = {name: [user[key]] for name, key in (("User", "as"), ("Uid", "as-uid")) if user.get(key)}
    acting["Group"] = user.get("as-groups") or []
    acting |= {f"Extra-{quote(key, safe='')}": each for key, each in dict(user.get("as-user-extra") or {}).items()}
    for name, values in acting.items():
        if not (isinstance(values, list) and all(isinstance(each, str) and each.isprintable() for each in values)):
            raise ValueError(f"{values!r} is not what kubectl takes for the {name.lower()} to act as.")
    return [(f"Impersonate-{name}", each) for name, values in acting.items() for each in values]
