"""What a bucket's errors say when the job's role cannot be assumed."""

import os
from types import SimpleNamespace

import pytest
from botocore import endpoint, utils

from rljob.storage.backend import StorageError
from rljob.storage.factory import open_backend
from tests.support import loopback

ROLE = "arn:aws:iam::123456789012:role/trainer"
GRANT = b"""<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>
<AccessKeyId>id</AccessKeyId><SecretAccessKey>key</SecretAccessKey><SessionToken>session</SessionToken>
<Expiration>2999-01-01T00:00:00Z</Expiration>
</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"""


def refusal(status, code, message):
    error = f"<ErrorResponse><Error><Code>{code}</Code><Message>{message}</Message></Error></ErrorResponse>"
    return status, {}, error.encode()


@pytest.fixture
def aws(tmp_path, monkeypatch):
    """STS and the container's agent give `answer`. The bucket denies everything."""
    fake = SimpleNamespace(answer=None)

    def answer(method, path):
        return (403, {}, b"<Error><Code>AccessDenied</Code></Error>") if path.startswith("/runs") else fake.answer

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(endpoint, "time", SimpleNamespace(sleep=lambda _: None))
    monkeypatch.setattr(utils.ContainerMetadataFetcher, "SLEEP_TIME", 0)
    with loopback.serving(answer) as fake.url:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_ENDPOINT_URL", fake.url)
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        yield fake


@pytest.fixture
def token(tmp_path, monkeypatch):
    (path := tmp_path / "token").write_text("the-web-identity")
    monkeypatch.setenv("AWS_ROLE_ARN", ROLE)
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(path))
    return path


def read_error():
    with pytest.raises(StorageError) as caught:
        next(open_backend("s3://runs/team").read("run.json"))
    assert "AWS_ACCESS_KEY_ID" not in caught.value.message
    return caught.value


@pytest.mark.parametrize(
    ("status", "code", "reason"),
    [
        (403, "AccessDenied", "StorageForbidden"),
        (400, "InvalidIdentityToken", "StorageForbidden"),
        (400, "Throttling", "StorageUnreachable"),
    ],
)
def test_a_refused_web_identity_quotes_sts(aws, token, status, code, reason):
    aws.answer = refusal(status, code, "No OpenIDConnect provider found")
    found = read_error()
    assert found.reason == reason
    assert f"STS answered AssumeRoleWithWebIdentity with {code}: No OpenIDConnect provider found" in found.message
    assert "bucket" not in found.message and token.read_text() not in found.message


def test_a_refused_role_of_a_profile_quotes_sts(aws, tmp_path):
    keys = "[profile base]\naws_access_key_id = id\naws_secret_access_key = key\n"
    (tmp_path / "config").write_text(f"[default]\nrole_arn = {ROLE}\nsource_profile = base\n{keys}")
    aws.answer = refusal(403, "AccessDenied", "not authorized to perform: sts:AssumeRole")
    assert "STS answered AssumeRole with AccessDenied: not authorized to perform" in read_error().message


def test_a_containers_agent_is_quoted(aws, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{aws.url}/v1/credentials")
    aws.answer = (400, {}, b"AccessDeniedException: Unauthorized Exception! EKS cannot assume the role")
    assert "EKS cannot assume the role" in read_error().message


def test_a_missing_token_is_not_taken_for_a_missing_file_of_the_run(aws, token):
    token.unlink()
    assert str(token) in read_error().message


def test_a_bucket_that_denies_a_role_points_to_that_role(aws, token):
    aws.answer = (200, {}, GRANT)
    assert "the job's role may list" in read_error().message
