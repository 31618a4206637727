"""Explains a failure to get AWS credentials, quoting the service that refused them."""

from botocore import exceptions

from rljob.storage.backend import StorageError
from rljob_api.reasons import Reason

# STS returns these error codes with HTTP 400, although they are transient.
TRANSIENT_CODES = ("Throttling", "ThrottlingException", "RequestLimitExceeded", "IDPCommunicationError")
MAX_QUOTED_CHARACTERS = 600


def to_storage_error(error: Exception, location: str) -> StorageError:
    """Converts an error that was raised while fetching credentials, before any request to the bucket."""
    reason = Reason.STORAGE_FORBIDDEN
    if isinstance(error, exceptions.ClientError):
        code = error.response["Error"].get("Code")
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        service = "STS" if error.operation_name.startswith("AssumeRole") else "AWS"
        detail = _one_line(error.response["Error"].get("Message") or f"HTTP {status}")
        cause = f"{service} answered {error.operation_name} with {code}: {detail}"
        fix = "Check the role's ARN and trust policy, and in a cluster the job's service account."
        if code in TRANSIENT_CODES or status == 429 or status >= 500:
            reason = Reason.STORAGE_UNREACHABLE
            fix = "This error is usually temporary."
    elif isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        reason = Reason.STORAGE_UNREACHABLE
        cause = _one_line(error)
        fix = "Allow access to STS, and check AWS_REGION."
    else:
        cause = _one_line(error)
        fix = "Check how the job is given its credentials, in a cluster by its service account or spec.pod."
    return StorageError(reason, f"Getting credentials for {location} failed. {cause}. {fix}", final=False)


def _one_line(message: object) -> str:
    """Returns the message on one line, truncated and without a final period."""
    return " ".join(str(message).split())[:MAX_QUOTED_CHARACTERS].rstrip(".")
