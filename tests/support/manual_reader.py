"""Extracts commands from the manual's pages, and runs them unchanged in a shell."""

import json
import os
import subprocess
import sys

import pytest

from rljob_cli import yaml_text
from tests.support import needs, registry
from tests.support.manual import Page


def code_block(page, language, phrase):
    """Returns the page's only code block in that language that contains the phrase."""
    (content,) = (candidate for candidate in Page.read(needs.ROOT / page).blocks(language) if phrase in candidate)
    return content


def yaml_block(page, phrase):
    """Parses the page's only YAML block that contains the phrase."""
    return yaml_text.load_documents(code_block(page, "yaml", phrase))[0]


class ManualReader:
    """The shell of a user who follows the manual.

    It runs in a folder with the examples, the chart and `.venv`. If a namespace is given, the kubeconfig selects it.
    """

    def __init__(self, folder, namespace=None):
        if namespace:
            config = namespace.cluster.kubeconfig()
            config["contexts"][0]["context"]["namespace"] = namespace.name
            (folder / "kubeconfig").write_text(json.dumps(config))
        for name in ("examples", "helm"):
            (folder / name).symlink_to(needs.ROOT / name)
        (folder / ".venv").symlink_to(sys.prefix)
        start = 'cd "$0" && export KUBECONFIG=$0/kubeconfig PATH=$1:$PATH && set -e; eval "$2"'
        prefix = namespace.cluster.prefix if namespace else []
        self._shell = [*prefix, "bash", "-c", start, folder, os.path.dirname(sys.executable)]
        self.registry = registry.ADDRESS

    def run(self, script):
        """Runs a shell script, asserts that it succeeds, and returns its output."""
        process = self._start(script)
        output = process.communicate()[0]
        print(f"$ {script}\n{output[-3000:]}")
        assert process.returncode == 0
        return output

    def follow(self, page, phrase, before="", after=""):
        """Runs the page's command that contains the phrase, between `before` and `after`. Returns its output."""
        return self.run(before + self._command(page, phrase) + after)

    def watch(self, page, phrase, until):
        """Runs the page's command until a line of its output satisfies `until`, and returns that line."""
        with self._start("exec " + self._command(page, phrase)) as process:
            try:
                for line in process.stdout:
                    assert " Failed " not in line, line
                    if until(line):
                        return line
            finally:
                process.terminate()
        pytest.fail("the watch ended")

    def _command(self, page, phrase):
        """Returns the page's only shell line that contains the phrase, with `registry` in place of the example's."""
        (line,) = (line for line in code_block(page, "sh", phrase).splitlines() if phrase in line)
        return line.replace("registry.example.com", self.registry)

    def _start(self, script):
        return subprocess.Popen([*self._shell, script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
