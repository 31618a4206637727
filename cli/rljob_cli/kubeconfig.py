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
SECTIONS = ("clusters", "contexts", "users")
Headers = list[tuple[str, str]]


class ClusterAccess(NamedTuple):
    """The settings for connecting to a cluster."""

    configuration: Any
    """A `kubernetes.client.Configuration`."""
    namespace: str | None
    impersonation_headers: Headers


class _KubeconfigFiles(KubeConfigMerger):  # type: ignore[misc]
    """Merges kubeconfig files the way kubectl does.

    The base class takes the current context from the last file instead of the first, and fails on a file that is empty
    or in UTF-16.
    """

    config_merged: Any

    def load_config(self, path: str) -> None:
        try:
            content = yaml.load(Path(path).read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or {}
            if self.config_merged is None:
                self.config_merged = ConfigNode(path, {section: [] for section in SECTIONS}, path)
            for section in SECTIONS:
                self._merge(section, content.get(section) or [], path)
        except OSError as error:
            raise Refusal(Reason.NO_CLUSTER, f"The kubeconfig {path} cannot be read: {error.strerror}.") from None
        except (yaml.YAMLError, AttributeError, TypeError, KeyError) as error:
            # Report only the line number, because the line itself may contain a token.
            mark = getattr(error, "problem_mark", None)
            position = f" at line {mark.line + 1}" if mark else ""
            raise Refusal(Reason.NO_CLUSTER, f"The kubeconfig {path} is malformed{position}.") from None
        self.config_files[path] = content

    @property
    def current_context(self) -> str | None:
        """The current context of the first file that sets one."""
        contexts = (content.get("current-context") for content in self.config_files.values())
        return next((context for context in contexts if context), None)


def load_kubeconfig(file: Path | None, context: str | None) -> ClusterAccess:
    """Returns the settings that kubectl would use with these --kubeconfig and --context options.

    Inside a pod, those are its service account's, unless a file or a context is selected.
    """
    paths = str(file or os.environ.get("KUBECONFIG") or "~/.kube/config")
    files = _KubeconfigFiles(paths)
    configuration = client.Configuration()
    context = context or files.current_context
    try:
        if not (file or context) and POD_NAMESPACE.exists():
            config.load_incluster_config(configuration)
            return ClusterAccess(configuration, POD_NAMESPACE.read_text(), [])
        if not files.paths:
            raise Refusal(Reason.NO_CLUSTER, f"No cluster is set up: there is no kubeconfig at {paths}.")
        context_names = [entry["name"] for entry in files.config.value["contexts"]]
        if context not in context_names:
            problem = f"no context {context}" if context else "no current context"
            advice = f" Give --context one of: {', '.join(map(str, context_names[:20]))}." if context_names else ""
            raise Refusal(Reason.NO_CLUSTER, f"No cluster is set up: {paths} has {problem}.{advice}")
        loader = KubeConfigLoader(files.config, context, config_base_path=None, config_persister=files.save_changes)
        loader.load_and_set(configuration)
        context_settings = loader.current_context["context"]
        user_entry = files.config["users"].get_with_name(context_settings.get("user"), safe=True)
        user = user_entry.safe_get("user") if user_entry else None
        return ClusterAccess(configuration, context_settings.get("namespace"), _impersonation_headers(user or {}))
    except (config.ConfigException, TypeError, KeyError, ValueError, OSError) as error:
        raise Refusal(Reason.NO_CLUSTER, f"The kubeconfig cannot be used: {error}") from None


def _impersonation_headers(user: Json) -> Headers:
    """Returns the Impersonate-* headers for the `as` settings of a kubeconfig's user.

    The Kubernetes library ignores these settings, and would act with all of the user's own permissions.
    """
    values_by_header = {name: [user[key]] for name, key in (("User", "as"), ("Uid", "as-uid")) if user.get(key)}
    values_by_header["Group"] = user.get("as-groups") or []
    for key, values in dict(user.get("as-user-extra") or {}).items():
        values_by_header[f"Extra-{quote(key, safe='')}"] = values
    for name, values in values_by_header.items():
        if not (isinstance(values, list) and all(isinstance(value, str) and value.isprintable() for value in values)):
            raise ValueError(f"{values!r} is not a valid value for the {name.lower()} to act as.")
    return [(f"Impersonate-{name}", value) for name, values in values_by_header.items() for value in values]
