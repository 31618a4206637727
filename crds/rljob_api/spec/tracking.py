"""Settings for experiment trackers, which receive a run's metrics in addition to the run folder."""

from typing import Annotated

from pydantic import Field

from rljob_api.base import Matching, Settings, Text

Address = Annotated[str, Matching(r"^https?://[^@?#\s]+$", "an http or https address without a password", 2048)]


class TensorBoard(Settings):
    """The TensorBoard tracker, which has no settings."""


class MLflow(Settings):
    """Settings of the MLflow tracker."""

    uri: Address | None = None
    """The URL of the tracking server. Defaults to the environment variable MLFLOW_TRACKING_URI."""
    experiment: Text = Field("rljob", max_length=256)
    """The name of the MLflow experiment, which is created if it does not exist."""


class WeightsAndBiases(Settings):
    """Settings of the Weights & Biases tracker."""

    project: Text = Field("rljob", max_length=128)
    """The name of the project, which is created if it does not exist."""
    entity: Text | None = None
    """The team or user that owns the project. Defaults to the API key's entity."""
    group: Text | None = None
    """The name of a group in which related runs are shown together."""


class Tracking(Settings):
    """The experiment trackers that a job writes to."""

    tensorboard: TensorBoard | None = None
    """Set this to {} to write TensorBoard event files to tensorboard/ in the run folder."""
    mlflow: MLflow | None = None
    """Sends metrics to an MLflow server. To authenticate, set MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and
    MLFLOW_TRACKING_PASSWORD.
    """
    wandb: WeightsAndBiases | None = None
    """Sends metrics to Weights & Biases. Requires the environment variable WANDB_API_KEY, or WANDB_MODE=offline."""
