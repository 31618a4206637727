"""The kinds of environment for a language model."""

from rljob.envs.agent.environment import AgentEnvironment
from rljob.envs.base import Environment
from rljob.envs.dataset.environment import DatasetEnvironment
from rljob.envs.supervised.dataset import SupervisedDatasetEnvironment
from rljob.envs.supervised.stored_episodes import StoredEpisodesEnvironment
from rljob.envs.text.environment import TextEnvironment
from rljob.envs.text.openenv.environment import ListedOpenEnvEnvironment, OpenEnvEnvironment
from rljob.sandboxes.client import SandboxClient
from rljob.usercode.base import CodeLocation
from rljob_api.spec import EnvironmentSpec, LanguageSpec

KINDS: list[type[Environment]] = [
    DatasetEnvironment,
    OpenEnvEnvironment,
    ListedOpenEnvEnvironment,
    TextEnvironment,
    AgentEnvironment,
    StoredEpisodesEnvironment,
]


def create(
    settings: EnvironmentSpec,
    spec: LanguageSpec,
    code: CodeLocation | None = None,
    sandboxes: SandboxClient | None = None,
) -> Environment:
    """Returns an environment of the first kind that handles `settings`."""
    if spec.is_supervised and SupervisedDatasetEnvironment.has_replies(settings):
        return SupervisedDatasetEnvironment(settings, spec, code, sandboxes)
    kind = next(kind for kind in KINDS if kind.handles(settings))
    return kind(settings, spec, code, sandboxes)


def create_all(
    spec: LanguageSpec, code: CodeLocation | None = None, sandboxes: SandboxClient | None = None
) -> dict[str, Environment]:
    """Returns the job's environments by name, in the order of the spec."""
    return {settings.name: create(settings, spec, code, sandboxes) for settings in spec.environments}
