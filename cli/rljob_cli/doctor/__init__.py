"""`rljob doctor`: runs every check, and prints what they find."""

import json
from collections.abc import Iterator

from rich.text import Text

from rljob_api.errors import Refusal
from rljob_api.manifest import RLJob
from rljob_api.status import plain
from rljob_cli import terminal
from rljob_cli.cluster import Denied, KubeClient
from rljob_cli.doctor import installation, needs
from rljob_cli.doctor.finding import DoctorContext, Finding, Severity

CHECKS = {
    "Kubernetes": installation.kubernetes,
    "CRDs": installation.crd,
    "Operator": installation.operator,
    "KubeRay": installation.kuberay,
    "Namespace": installation.namespace,
    "Your rights": installation.rights,
    "Network": installation.network,
    "Manifest": needs.manifest,
    "Storage": needs.storage,
    "Pods": needs.pods,
    "GPUs": needs.gpus,
    "Quota": needs.quota,
}
COLOURS = {Severity.OK: "green", Severity.WARNING: "yellow", Severity.PROBLEM: "bold red", Severity.UNKNOWN: "dim"}


def examine(cluster: KubeClient, job: RLJob | None, as_json: bool) -> bool:
    """Whether nothing was found that would stop a job."""
    found = []
    for name, (verdict, message) in _findings(DoctorContext(cluster, job)):
        found.append({"check": name, "verdict": verdict, "message": message})
        if not as_json:
            terminal.out.print(Text.assemble((f"{verdict:9}", COLOURS[verdict]), f"{name:13}", plain(message)))
    if as_json:
        print(json.dumps(found, indent=2))
    return all(each["verdict"] != Severity.PROBLEM for each in found)


def _findings(patient: DoctorContext) -> Iterator[tuple[str, Finding]]:
    for name, check in CHECKS.items():
        try:
            yield from ((name, finding) for finding in check(patient))
        except Denied as denial:
            yield name, (Severity.UNKNOWN, f"You may not look. {denial}")
        except Refusal as refusal:
            yield name, (Severity.PROBLEM, refusal.message)
