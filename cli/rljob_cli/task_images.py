"""`rljob tasks build`. An image's tag is a digest of its folder, so what has not changed is not built again."""

import re
import shutil
import subprocess
from pathlib import Path

from rljob.envs.agent import harbor, images
from rljob.envs.agent.task import BadTask
from rljob_api import paths
from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason
from rljob_cli import terminal

BUILDERS = ("docker", "podman", "buildah")


def build(top: Path, registry: str | None, builder: str | None, flags: list[str]) -> None:
    if not (tasks := paths.task_folders(Path.cwd(), str(top))):
        raise Refusal(Reason.DATA_NOT_FOUND, f"There is no folder with a task.toml in {top}.")
    if not (program := next(filter(None, map(shutil.which, [builder] if builder else BUILDERS)), None)):
        raise Refusal(Reason.NOT_INSTALLED, f"Building images needs {builder or 'docker, podman or buildah'}.")
    if registry and not re.fullmatch(r"[a-z0-9][-_.:/a-z0-9]*", registry):
        raise Refusal(
            Reason.INVALID_SPEC, f"--registry takes a prefix such as registry.example.com/team, not {registry!r}."
        )
    failed, count = [], 0
    for task in tasks:
        try:
            for context in _contexts(task):
                count += _build(task, context, registry, program, flags)
        except (BadTask, subprocess.CalledProcessError) as error:
            terminal.notice(f"The task {task.name} {error if isinstance(error, BadTask) else 'did not build'}.")
            failed.append(task.name)
    terminal.say(f"Built {count} images for {len(tasks)} tasks.")
    if failed:
        raise Failure(Reason.BUILD_FAILED, f"{len(failed)} tasks have no image: {', '.join(failed):.500}")


def _contexts(task: Path) -> list[str]:
    named = harbor.config_of(task).environment.docker_image
    return [name for name in ("environment", "tests")[bool(named) :] if (task / name / "Dockerfile").exists()]


def _build(task: Path, context: str, registry: str | None, program: str, flags: list[str]) -> bool:
    name = re.sub("[^a-z0-9]+", "-", task.resolve().name.lower())[:60].strip("-") or "task"
    digest, noted = images.digest_of(task / context), images.noted(task)
    built = images.Built(image=f"{(registry or 'localhost').rstrip('/')}/{name}:{context}-{digest}", digest=digest)
    if noted.get(context) == built:
        return False
    terminal.say(f"Building {built.image}", "bold")
    subprocess.run([program, "build", *flags, "--tag", built.image, task / context], check=True)
    if registry:
        subprocess.run([program, "push", built.image], check=True)
    (task / images.NOTE).write_text(images.Note(images=noted | {context: built}).model_dump_json(indent=2) + "\n")
    return True
