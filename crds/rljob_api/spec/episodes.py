"""Settings for training on the episodes that another run has stored."""

from pydantic import Field

from rljob_api.base import Count, NonEmptyStr, ObjectName, StrictModel, ValidationRule


class StoredEpisodesSpec(StrictModel):
    """The training episodes of another run to imitate. By default these are the successful ones."""

    job: ObjectName | None = None
    """The name of an RLJob in the same namespace, or the name or ID of a stored run that `rljob runs` lists. The job
    waits until that one has ended or is suspended.
    """
    path: NonEmptyStr | None = Field(None, max_length=4096)
    """A run folder, as a path, pvc://CLAIM/PATH or s3://BUCKET/PATH."""
    environment: NonEmptyStr | None = Field(None, max_length=63)
    """The environment of that run whose episodes are used. By default those of all its environments are."""
    min_reward: float | None = None
    """The lowest reward of an episode that is used. If this is set, it decides instead of the episode's success."""
    max_per_task: Count | None = None
    """The maximum number of episodes of one task. Those with the highest rewards are used. By default there is no
    limit, so that easy tasks get more weight.
    """

    rules = (
        ValidationRule(
            "episodes takes exactly one of job and path",
            "has(self.job) != has(self.path)",
            lambda self: (self.job is None) != (self.path is None),
        ),
    )
