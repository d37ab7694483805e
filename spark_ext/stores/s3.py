"""Amazon S3, and the stores that speak its protocol."""

import configparser
import os

from pyarrow import fs

from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.stores.base import Store

DEFAULT_REGION = "us-east-1"


class S3Store(Store):
    """S3. One client serves every bucket, and it finds credentials as the AWS SDK does."""

    schemes = ("s3", "s3a")
    uri_format = "s3://BUCKET/PATH"
    variables = (
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "AWS_REGION",
        "AWS_DEFAULT_REGION",
        "AWS_ENDPOINT_URL",
        "AWS_ENDPOINT_URL_S3",
        "AWS_EC2_METADATA_DISABLED",
    )
    has_folders = False

    def connect(self, server: str) -> fs.FileSystem:
        return fs.S3FileSystem(
            endpoint_override=endpoint(),
            region=region() or DEFAULT_REGION,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=6),
        )

    def hadoop_scheme(self) -> str:
        return "s3a"

    def is_denial(self, error: OSError) -> bool:
        return "ACCESS_DENIED" in str(error)


def endpoint() -> str | None:
    """Return the URL of the server to use in place of Amazon's, if one is set."""
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or None


def region() -> str | None:
    """Return the region from the environment, or else from the AWS profile, if either has one."""
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or _profile_region()


def _profile_region() -> str | None:
    """Read the current profile's region from the AWS configuration file."""
    path = os.path.expanduser(os.environ.get("AWS_CONFIG_FILE") or "~/.aws/config")
    profile = os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE") or "default"
    config = configparser.RawConfigParser(strict=False, inline_comment_prefixes=("#", ";"))
    try:
        config.read(path, "utf-8-sig")
    except (configparser.Error, UnicodeError):
        # The parser's own message quotes a line of the file, which may hold a secret key.
        raise UserError(f"cannot parse {path}. Mend it, or set AWS_REGION.") from None
    for section in (f"profile {profile}", profile):
        if name := config.get(section, "region", fallback=""):
            return name
    return None
