"""Runs the real Prometheus and promtool with the chart's monitoring files."""

import json
import subprocess
import sys
from urllib.parse import urlencode

import psutil
import yaml

from tests.support import needs

FILES = needs.ROOT / "helm/rljob/monitoring"
PORT = 19090
QUERY_SCRIPT = """
import json, sys, urllib.parse, urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
print(json.dumps([json.load(opener.open(url))["data"] for url in json.load(sys.stdin)]))
"""


def tool_path(name):
    """Installs a tool with tests/rig/tools if necessary, and returns its path."""
    result = subprocess.run([needs.ROOT / "tests/rig/tools", name], capture_output=True, text=True)
    if result.returncode:
        needs.missing(result.stderr.strip()[-500:])
    return result.stdout.strip()


def promtool(*arguments, text=None):
    result = subprocess.run([tool_path("promtool"), *arguments], input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def dashboard_queries(**variables):
    """Returns the query of each dashboard panel by its title, with the dashboard's variables filled in."""
    queries = {}
    for panel in json.loads((FILES / "dashboard.json").read_text())["panels"]:
        [query] = (target["expr"] for target in panel["targets"])
        for name, value in variables.items():
            query = query.replace(f"${name}", value)
        queries[panel["title"]] = query
    return queries


class Prometheus:
    """A Prometheus server in the one-node cluster's network, which discovers pods with the chart's scrape.yaml."""

    def __init__(self, cluster, folder):
        self.cluster = cluster
        config = yaml.safe_load((FILES / "scrape.yaml").read_text())
        for job in config["scrape_configs"]:
            job["kubernetes_sd_configs"][0]["kubeconfig_file"] = str(cluster.folder / "node/kubeconfig")
        config |= {"global": {"scrape_interval": "1s"}, "rule_files": [str(FILES / "alerts.yaml")]}
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        self.command = [
            tool_path("prometheus"),
            f"--config.file={folder}/prometheus.yaml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address=127.0.0.1:{PORT}",
            "--log.level=warn",
        ]

    def __enter__(self):
        self.process = subprocess.Popen([*self.cluster.prefix, *self.command])
        return self

    def __exit__(self, *_):
        for child in psutil.Process(self.process.pid).children():
            child.kill()
        self.process.kill()
        self.process.wait()

    def query_range(self, queries, start, end):
        """Runs named range queries, as a dashboard does. Returns each one's series, as pairs of labels and values."""
        span = {"start": start, "end": end, "step": 1}
        urls = [
            f"http://127.0.0.1:{PORT}/api/v1/query_range?{urlencode(span | {'query': query})}"
            for query in queries.values()
        ]
        responses = json.loads(self.cluster.run(sys.executable, "-c", QUERY_SCRIPT, text=json.dumps(urls)).stdout)
        return {
            name: [
                (series["metric"], [float(value) for _, value in series["values"] if value != "NaN"])
                for series in response["result"]
            ]
            for name, response in zip(queries, responses, strict=True)
        }
