"""Settings for experiment trackers, which receive a run's metrics in addition to the run folder."""

from typing import Annotated

from pydantic import Field

from rljob_api.base import NonEmptyStr, StrictModel, StringPattern

TrackerUrl = Annotated[str, StringPattern(r"^https?://[^@?#\s]+$", "an http or https address without a password", 2048)]


class TensorBoardSpec(StrictModel):
    """The TensorBoard tracker, which has no settings."""


class MLflowSpec(StrictModel):
    """Settings of the MLflow tracker."""

    uri: TrackerUrl | None = None
    """The URL of the tracking server. Defaults to the environment variable MLFLOW_TRACKING_URI."""
    experiment: NonEmptyStr = Field("rljob", max_length=256)
    """The name of the MLflow experiment, which is created if it does not exist."""


class WandbSpec(StrictModel):
    """Settings of the Weights & Biases tracker."""

    project: NonEmptyStr = Field("rljob", max_length=128)
    """The name of the project, which is created if it does not exist."""
    entity: NonEmptyStr | None = None
    """The team or user that owns the project. Defaults to the API key's entity."""
    group: NonEmptyStr | None = None
    """The name of a group in which related runs are shown together."""


class TrackingSpec(StrictModel):
    """The experiment trackers that a job writes to."""

    tensorboard: TensorBoardSpec | None = None
    """Set this to {} to write TensorBoard event files to tensorboard/ in the run folder."""
    mlflow: MLflowSpec | None = None
    """Sends metrics to an MLflow server. To authenticate, set MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and
    MLFLOW_TRACKING_PASSWORD.
    """
    wandb: WandbSpec | None = None
    """Sends metrics to Weights & Biases. Requires the environment variable WANDB_API_KEY, or WANDB_MODE=offline."""
