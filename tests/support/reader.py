"""Takes commands from the manual's pages, and gives them to a shell as they stand."""

import json
import os
import subprocess
import sys

import pytest

from rljob_cli import yaml_text
from tests.support import needs, registry
from tests.support.manual import Page


def block(page, language, phrase):
    """The one block of the page that has the phrase."""
    (found,) = (each for each in Page.read(needs.ROOT / page).blocks(language) if phrase in each)
    return found


def settings(page, phrase):
    return yaml_text.load_documents(block(page, "yaml", phrase))[0]


class Reader:
    """One whose kubeconfig names the namespace, if there is one, in a folder that has the examples and `.venv`."""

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
        said = (process := self._begin(script)).communicate()[0]
        print(f"$ {script}\n{said[-3000:]}")
        assert process.returncode == 0
        return said

    def follow(self, page, phrase, before="", after=""):
        return self.run(before + self._line(page, phrase) + after)

    def watch(self, page, phrase, until):
        with self._begin("exec " + self._line(page, phrase)) as process:
            try:
                for line in process.stdout:
                    assert " Failed " not in line, line
                    if until(line):
                        return line
            finally:
                process.terminate()
        pytest.fail("the watch ended")

    def _line(self, page, phrase):
        """The one line of the page that has the phrase, with the reader's own registry."""
        (line,) = (line for line in block(page, "sh", phrase).splitlines() if phrase in line)
        return line.replace("registry.example.com", self.registry)

    def _begin(self, script):
        return subprocess.Popen([*self._shell, script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
