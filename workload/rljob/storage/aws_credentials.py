"""Explains why AWS gave no credentials, in the words of the service that refused them."""

from botocore import exceptions

from rljob.storage.backend import StorageError
from rljob_api.reasons import Reason

# STS answers these with HTTP 400, though they pass by themselves.
PASSING_CODES = ("Throttling", "ThrottlingException", "RequestLimitExceeded", "IDPCommunicationError")
MOST_QUOTED = 600


def trouble_of(error: Exception, location: str) -> StorageError:
    """`error` was raised while credentials were fetched, before any request to the bucket."""
    reason = Reason.STORAGE_FORBIDDEN
    if isinstance(error, exceptions.ClientError):
        code = error.response["Error"].get("Code")
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        service = "STS" if error.operation_name.startswith("AssumeRole") else "AWS"
        said = _quoted(error.response["Error"].get("Message") or f"HTTP {status}")
        cause = f"{service} answered {error.operation_name} with {code}: {said}"
        fix = "Check the role's ARN and trust policy, and in a cluster the job's service account."
        if code in PASSING_CODES or status == 429 or status >= 500:
            reason = Reason.STORAGE_UNREACHABLE
            fix = "That usually passes."
    elif isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        reason = Reason.STORAGE_UNREACHABLE
        cause = _quoted(error)
        fix = "Allow access to STS, and check AWS_REGION."
    else:
        cause = _quoted(error)
        fix = "Check how the job is given its credentials, in a cluster by its service account or spec.pod."
    return StorageError(reason, f"Getting credentials for {location} failed. {cause}. {fix}", False)


def _quoted(said: object) -> str:
    return " ".join(str(said).split())[:MOST_QUOTED].rstrip(".")
