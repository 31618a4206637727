"""Runs every check of `rljob doctor`, and prints the findings."""

import json
from collections.abc import Iterator

from rich.text import Text

from rljob_api.errors import Refusal
from rljob_api.manifest import RLJob
from rljob_api.status import sanitize_text
from rljob_cli import terminal
from rljob_cli.cluster import Forbidden, KubeClient
from rljob_cli.doctor import installation, job_requirements
from rljob_cli.doctor.context import DoctorContext, Finding, Severity

CHECKS = {
    "Kubernetes": installation.check_kubernetes_version,
    "CRDs": installation.check_crds,
    "Operator": installation.check_operator,
    "KubeRay": installation.check_kuberay,
    "Namespace": installation.check_namespace,
    "Your rights": installation.check_permissions,
    "Network": installation.check_network_policies,
    "Manifest": job_requirements.check_manifest,
    "Storage": job_requirements.check_storage,
    "Model cache": job_requirements.check_model_cache,
    "Pods": job_requirements.check_pods,
    "GPUs": job_requirements.check_gpus,
    "Quota": job_requirements.check_quotas,
}
COLOURS = {Severity.OK: "green", Severity.WARNING: "yellow", Severity.PROBLEM: "bold red", Severity.UNKNOWN: "dim"}


def run_checks(cluster: KubeClient, job: RLJob | None, as_json: bool) -> bool:
    """Prints the findings of all checks, and returns True unless one of them would keep a job from starting."""
    results = []
    for name, (severity, message) in _collect_findings(DoctorContext(cluster, job)):
        results.append({"check": name, "verdict": severity, "message": message})
        if not as_json:
            terminal.out.print(
                Text.assemble((f"{severity:9}", COLOURS[severity]), f"{name:13}", sanitize_text(message))
            )
    if as_json:
        print(json.dumps(results, indent=2))
    return all(result["verdict"] != Severity.PROBLEM for result in results)


def _collect_findings(context: DoctorContext) -> Iterator[tuple[str, Finding]]:
    """Yields each finding with the name of its check. A request that the cluster rejects becomes a finding too."""
    for name, check in CHECKS.items():
        try:
            yield from ((name, finding) for finding in check(context))
        except Forbidden as error:
            yield name, (Severity.UNKNOWN, f"You lack permission to check this. {error}")
        except Refusal as refusal:
            yield name, (Severity.PROBLEM, refusal.message)
