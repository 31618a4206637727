"""Which sandbox an episode starts with."""

from rljob_api.sandboxes import SandboxTemplate
from rljob_api.spec import EnvironmentSpec
from rljob_api.spec.agents import ImageSandbox
from rljob_sandbox import WORKSPACE


def of_environment(environment: EnvironmentSpec) -> SandboxTemplate | None:
    """Of one whose tasks all use the same image."""
    if isinstance(settings := environment.sandbox, ImageSandbox):
        return SandboxTemplate(environment=environment.name, image=settings.image, folder=WORKSPACE)
    return None
