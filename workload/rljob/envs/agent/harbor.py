"""Reads a Harbor task's folder."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from rljob.envs.agent import harbor_config, images, task
from rljob.envs.agent.task import AgentPhase, AgentTask, BadTask, Preparation, TaskScript, TaskStep, files_under, packed
from rljob.envs.dataset import text
from rljob.envs.dataset.options import ReadOptions
from rljob_api.sandboxes import SandboxTemplate
from rljob_api.spec import AgentSpec
from rljob_api.spec.agents import Reach
from rljob_sandbox import LOGS

S = TypeVar("S", bound=harbor_config.Section)


def config_of(folder: Path) -> harbor_config.HarborConfig:
    if compose := next(folder.glob("environment/*compose.y*ml"), None):
        raise BadTask(f"has environment/{compose.name}, and tasks of several containers are not supported")
    return harbor_config.read(_text(folder / "task.toml"))


def read(folder: Path, name: str, environment: str, agent: AgentSpec) -> AgentTask:
    return _Reader(folder, config_of(folder), environment, agent).assignment(name)


@dataclass(frozen=True)
class _Reader:
    folder: Path
    config: harbor_config.HarborConfig
    environment: str
    agent: AgentSpec

    def assignment(self, name: str) -> AgentTask:
        config, agent = self.config, self.agent
        listed = config.steps or [harbor_config.HarborStep(name="-")]
        steps = tuple(self._step(each, first=each is listed[0]) for each in listed)
        if any(step.apart for step in steps[:-1]):
            raise BadTask("has a separate verifier before its last step, which is not supported")
        shape = self._shape(config.environment, "environment", agent.tasks.image)
        own = config.metadata.get("rljob")
        return AgentTask(
            name,
            shape.but(egress=agent.sandbox.egress.setup if steps[0].preparations else steps[0].agent.egress),
            steps,
            self._filled(config.environment.env),
            config.multi_step_reward_strategy == "final",
            agent.verifier.keep_processes or (isinstance(own, dict) and own.get("keep_processes") is True),
        )

    def _step(self, step: harbor_config.HarborStep, first: bool) -> TaskStep:
        config, settings, egress = self.config, self.agent, self.agent.sandbox.egress
        own = self.folder / "steps" / step.name if config.steps else self.folder
        agent, verifier = _over(config.agent, step.agent), _over(config.verifier, step.verifier)
        if "test.sh" not in (tests := files_under(self.folder / "tests", own / "tests")):
            raise BadTask(f"has no {(own / 'tests/test.sh').relative_to(self.folder)}")
        solution = files_under(own / "solution")
        apart = None
        if settings.verifier.separate or verifier.environment_mode == "separate" or verifier.environment:
            apart = self._shape(config.environment, "environment", settings.tasks.image)
            own_image = config.environment.model_copy(update={"docker_image": None})
            apart = self._shape(verifier.environment or own_image, "tests", apart.image)
        checking = self._egress(egress.verifier, verifier)
        artifacts = [each if isinstance(each, str) else each.source for each in (*config.artifacts, *step.artifacts)]
        carried = (*artifacts, *settings.verifier.paths)
        return TaskStep(
            prompt=_without_canary(_text(own / "instruction.md")),
            agent=AgentPhase(
                task.limit(settings.timeout, agent.timeout_sec, task.AGENT_SECONDS),
                self._egress(egress.agent, agent),
                self._user(agent.user),
            ),
            verifier=AgentPhase(
                task.limit(settings.verifier.timeout, verifier.timeout_sec, task.VERIFIER_SECONDS),
                checking,
                self._user(verifier.user),
                self._filled((verifier.environment.env if verifier.environment else {}) | verifier.env),
            ),
            tests=TaskScript(packed(tests), "test.sh"),
            solution=TaskScript(packed(solution), "solve.sh", self._filled(config.solution.env))
            if "solve.sh" in solution
            else None,
            preparations=(*(self._first_preparations() if first else ()), *_preparations(own, step)),
            setup_egress=egress.setup,
            least=step.min_reward if isinstance(step.min_reward, dict) else _only_reward(step.min_reward),
            apart=apart and apart.but(egress=checking),
            carried=(*carried, f"{LOGS}/artifacts") if carried else (),
        )

    def _first_preparations(self) -> list[Preparation]:
        """Without a Dockerfile, what is in environment/ belongs in the working folder."""
        files = {} if (self.folder / "environment/Dockerfile").exists() else files_under(self.folder / "environment")
        given = [Preparation("the task's environment/", files=packed(files))] if files else []
        return [*given, *task.setup_of(self.agent), *_healthcheck(self.config.environment.healthcheck)]

    def _shape(self, settings: harbor_config.HarborEnvironment, context: str, usual: str | None) -> SandboxTemplate:
        def size(megabytes: int | None, older: str | None) -> str | None:
            return f"{megabytes}Mi" if megabytes else older and f"{older.upper()}i"

        return SandboxTemplate(
            environment=self.environment,
            image=settings.docker_image or images.built_from(self.folder, context) or usual,
            folder=settings.workdir,
            cpu=f"{settings.cpus:g}" if settings.cpus else None,
            memory=size(settings.memory_mb, settings.memory),
            disk=size(settings.storage_mb, settings.storage),
        )

    def _egress(self, allowed: Reach, phase: harbor_config.HarborAgent) -> Reach:
        """A task may close what the manifest opens, and never opens anything."""
        whole = self.config.environment
        mode = phase.network_mode or whole.network_mode or ("public" if whole.allow_internet else "no-network")
        return allowed if mode == "public" else "none"

    def _user(self, user: str | int | None) -> str | int | None:
        if user is not None and self.agent.sandbox.run_as_user not in (0, int(user) if str(user).isdigit() else 0):
            raise BadTask(f"asks for the user {user}. Only root can become another: set sandbox.runAsUser to 0")
        return user

    def _filled(self, env: Mapping[str, str]) -> dict[str, str]:
        """Harbor fills ${NAME} from its host. Nothing of the job's pods may reach a sandbox."""

        def value(text: str) -> str:
            if not (match := re.fullmatch(r"\$\{(\w+)(?::-(.*))?\}", text)):
                return text
            if (found := self.agent.env.get(match[1], match[2])) is None:
                raise BadTask(f"needs the variable {match[1]}. Give it in agent.env")
            return found

        return {name: value(text) for name, text in env.items()}


def _preparations(own: Path, step: harbor_config.HarborStep) -> list[Preparation]:
    files = files_under(own / "workdir")
    script = task.with_shell("setup.sh") if "setup.sh" in files else ""
    given = [Preparation(f"the set-up of step {step.name}", script, files=packed(files))] if files else []
    return given + _healthcheck(step.healthcheck)


def _healthcheck(check: harbor_config.Healthcheck | None) -> list[Preparation]:
    if check is None:
        return []
    tries = max(check.retries, 1) + math.ceil(check.start_period_sec / max(check.interval_sec, 0.1))
    return [Preparation("the health check", check.command, check.timeout_sec, tries=tries, pause=check.interval_sec)]


def _only_reward(least: float | None) -> dict[str, float]:
    return {} if least is None else {"reward": least}


def _over(whole: S, step: S) -> S:
    return whole.model_copy(update={name: getattr(step, name) for name in step.model_fields_set})


def _without_canary(instruction: str) -> str:
    """Benchmarks mark their files with a comment at the top, which is not meant for the model."""
    return re.sub(r"\A(?:[ \t]*(?:<!--|#)[^\n]*\bcanary GUID\b[^\n]*\n+)+", "", instruction).strip()


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return text.open_text(file, str(path), ReadOptions(), lambda _: None).read()
    except UnicodeError:
        raise BadTask(f"has a {path.name} that is not UTF-8 text") from None
    except FileNotFoundError:
        raise BadTask(f"has no {path.name}" + f" in {path.parent.name}" * ("steps" in path.parts)) from None
