"""A real image registry, on the loopback of the test cluster's node."""

import base64
import contextlib
import json
import subprocess

from tests.support import agents, needs, runs

ADDRESS = "127.0.0.1:5000"
USER = "tests"
PASSWORD = "not-a-secret"
PASSWORD_HASH = "$2b$04$RJJ1C7v3G4GZ9d1ln3BEauxOvYJNpLZ73yLAE6oz3i1Pt4RMOlona"
LOGIN = json.dumps({"auths": {ADDRESS: {"auth": base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()}}})


@contextlib.contextmanager
def running(cluster, folder, address=ADDRESS, private=True):
    """Runs a registry, which requires a login if `private`.

    Yields the environment variables that log buildah in to a registry at ADDRESS.
    """
    executable = subprocess.check_output([needs.ROOT / "tests/rig/tools", "registry"], text=True).strip()
    settings = {
        "version": 0.1,
        "http": {"addr": address},
        "storage": {"filesystem": {"rootdirectory": str(folder / "blobs")}},
    }
    if private:
        settings["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "users")}}
    files = {
        "settings.json": json.dumps(settings),
        "users": f"{USER}:{PASSWORD_HASH}\n",
        "login.json": LOGIN,
        "plain.conf": f'[[registry]]\nlocation = "{ADDRESS}"\ninsecure = true\n',
    }
    agents.write(folder, files)
    with (folder / "log").open("w") as log:
        command = [*cluster.prefix, executable, "serve", folder / "settings.json"]
        with subprocess.Popen(command, stdout=log, stderr=log) as server:
            try:
                runs.until(lambda: "listening on" in (folder / "log").read_text(), "the registry", 60)
                yield {"REGISTRY_AUTH_FILE": folder / "login.json", "CONTAINERS_REGISTRIES_CONF": folder / "plain.conf"}
            finally:
                runs.kill_process_tree(server.pid)
