"""Hadoop's connector for each store: its jar, and settings that make it agree with our client.

Throughout, `configured` holds the settings that the site and the user have made, which ours must
not contradict. HDFS needs nothing here: its client is part of Spark.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from ndspark.spark_ext import files, versions
from ndspark.spark_ext.spark import gcs_jar, site
from ndspark.spark_ext.stores import azure, gcs, s3

SparkSettings = Mapping[str, str]

_FS = "spark.hadoop.fs."
# Keys in Hadoop's own settings come first, as they do by default. The last provider adds the
# environment, profiles and roles.
_S3_CREDENTIAL_PROVIDERS = (
    "org.apache.hadoop.fs.s3a.TemporaryAWSCredentialsProvider,"
    "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider,"
    "software.amazon.awssdk.auth.credentials.DefaultCredentialsProvider"
)
# Variables that only work together. If one is configured for executors, we add none of its group.
_VARIABLE_GROUPS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    ("AWS_REGION", "AWS_DEFAULT_REGION"),
    ("AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_KEY"),
    ("AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET"),
)
_SECRET_NAMES = r"(?i)secret|password|token|access[._]?key|storage_key|account\.key"


def _s3_settings(configured: SparkSettings) -> dict[str, str]:
    """Return the region and the endpoint for hadoop-aws, which finds the keys itself."""
    settings = {
        "s3.impl": "org.apache.hadoop.fs.s3a.S3AFileSystem",
        "s3a.aws.credentials.provider": _S3_CREDENTIAL_PROVIDERS,
    }
    if region := s3.region():
        settings["s3a.endpoint.region"] = region
    configured_endpoint = configured.get(_FS + "s3a.endpoint")
    if not configured_endpoint:
        # A configured endpoint may imply its region, so only ours gets a default one.
        settings.setdefault("s3a.endpoint.region", s3.DEFAULT_REGION)
        if endpoint := s3.endpoint():
            settings |= {"s3a.endpoint": endpoint, "s3a.path.style.access": "true"}
    elif configured_endpoint == s3.endpoint():
        settings["s3a.path.style.access"] = "true"
    return settings


def _gcs_settings(configured: SparkSettings) -> dict[str, str]:
    settings = {
        "gs.impl": "com.google.cloud.hadoop.fs.gcs.GoogleHadoopFileSystem",
        "AbstractFileSystem.gs.impl": "com.google.cloud.hadoop.fs.gcs.GoogleHadoopFS",
        # The connector cannot parse Hadoop 3.5's default, which is "64m".
        "gs.block.size": str(64 * 2**20),
    }
    if url := gcs.emulator():
        return settings | {
            "gs.storage.root.url": f"{url}/",
            "gs.auth.type": "UNAUTHENTICATED",
            # The client for folders would ignore the emulator's URL.
            "gs.hierarchical.namespace.folders.enable": "false",
            # Emulators support neither moves nor batched requests.
            "gs.operation.move.enable": "false",
            "gs.max.requests.per.batch": "1",
        }
    if _has_prefix(configured, _FS + "gs.auth.", "spark.hadoop.google.cloud.auth."):
        return settings
    return settings | {"gs.auth.type": "APPLICATION_DEFAULT"}


def _azure_settings(configured: SparkSettings) -> dict[str, str]:
    settings = {}
    if url := azure.emulator():
        settings = {
            "abfs.endpoint": url.netloc,
            "always.use.https": "false",
            "account.hns.enabled": "false",
            "fns.account.service.type": "BLOB",
            "networking.library": "JDK_HTTP_URL_CONNECTION",  # The default library needs TLS.
            "metrics.collection.enabled": "false",
        }
    credential_prefixes = [f"{_FS}azure.account.{name}" for name in ("auth.", "key", "oauth")]
    if not _has_prefix(configured, *credential_prefixes):
        settings |= {f"account.{name}": value for name, value in _azure_credentials().items()}
    return {f"azure.{name}": value for name, value in settings.items()}


def _azure_credentials() -> dict[str, str]:
    """Return how to sign in: by a key for the account that has one, and otherwise by OAuth.

    Hadoop substitutes `${env.NAME}` wherever it runs, so no setting holds a secret.
    """
    if not os.environ.get("AZURE_STORAGE_KEY"):
        return _azure_oauth()
    shared_key = {"auth.type": "SharedKey", "key": "${env.AZURE_STORAGE_KEY}"}
    account = os.environ.get("AZURE_STORAGE_ACCOUNT")
    if not account:
        return shared_key
    for_account = {
        f"{name}.{account}.dfs.{cloud}": value
        for name, value in shared_key.items()
        for cloud in azure.CLOUDS
    }
    return _azure_oauth() | for_account


def _azure_oauth() -> dict[str, str]:
    """Return settings for a client secret, a workload identity, or else a managed identity."""
    tenant = os.environ.get("AZURE_TENANT_ID")
    authority = os.environ.get("AZURE_AUTHORITY_HOST")
    identity = {
        "client.id": os.environ.get("AZURE_CLIENT_ID"),
        "msi.tenant": tenant,
        "msi.authority": authority,
    }
    if os.environ.get("AZURE_CLIENT_SECRET") and tenant:
        provider = "ClientCredsTokenProvider"
        host = (authority or "https://login.microsoftonline.com").rstrip("/")
        identity["client.secret"] = "${env.AZURE_CLIENT_SECRET}"
        identity["client.endpoint"] = f"{host}/{tenant}/oauth2/token"
    elif token_file := os.environ.get("AZURE_FEDERATED_TOKEN_FILE"):
        provider = "WorkloadIdentityTokenProvider"
        identity["token.file"] = token_file
    else:
        provider = "MsiTokenProvider"
    settings = {f"oauth2.{name}": value for name, value in identity.items() if value}
    settings["auth.type"] = "OAuth"
    settings["oauth.provider.type"] = f"org.apache.hadoop.fs.azurebfs.oauth2.{provider}"
    return settings


def _has_prefix(configured: SparkSettings, *prefixes: str) -> bool:
    return any(name.startswith(prefixes) for name in configured)


@dataclass(frozen=True)
class Connector:
    """What Spark needs to reach one store."""

    scheme: str
    hadoop_module: str | None  # the Hadoop package that has its jar; None for Google's own
    settings: Callable[[SparkSettings], dict[str, str]]  # names are relative to `spark.hadoop.fs.`
    missing_jar_error: str  # a pattern for the JVM's error when the jar is missing

    def submit_option(self) -> str:
        """Return the option of spark-submit that adds the jar."""
        if self.hadoop_module:
            return f"--packages {versions.hadoop_package(self.hadoop_module)}"
        return f"--jars {gcs_jar.NAME}"


# Each connector is listed under the keyword of `session` that asks for it.
CONNECTORS = {
    "s3": Connector("s3", "hadoop-aws", _s3_settings, "S3AFileSystem not found"),
    "gcs": Connector("gs", None, _gcs_settings, 'GoogleHadoopFileSystem not found|for scheme "gs"'),
    "azure": Connector("abfss", "hadoop-azure", _azure_settings, "AzureBlobFileSystem not found"),
}


def packages(stores: Iterable[str]) -> list[str]:
    """Return the Maven coordinates of these stores' connectors."""
    modules = (CONNECTORS[name].hadoop_module for name in stores)
    return [versions.hadoop_package(module) for module in modules if module]


def needed(*locations: files.Location) -> dict[str, bool]:
    """Return the keywords that `session` needs to reach these locations."""
    schemes = {scheme for location in locations for scheme in files.store_of(location).schemes}
    return {name: True for name, connector in CONNECTORS.items() if connector.scheme in schemes}


def missing_connector(error: str) -> str | None:
    """Return the keyword of the connector whose absence a JVM's error reports, if any."""
    for name, connector in CONNECTORS.items():
        if re.search(connector.missing_jar_error, error):
            return name
    return None


def hadoop_settings(stores: Iterable[str], configured: SparkSettings) -> dict[str, str]:
    """Return the Spark settings for these stores' connectors."""
    return {
        _FS + name: value
        for store in stores
        for name, value in CONNECTORS[store].settings(configured).items()
    }


def executor_settings(stores: Iterable[str], configured: SparkSettings) -> dict[str, str]:
    """Give executors the driver's variables, and hide the keys from Spark's UI and logs."""
    variables = s3.S3Store().settings() | gcs.GcsStore().settings() | azure.AzureStore().settings()
    # This one names a file, which only the driver may have.
    variables.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
    if "s3" in stores and (region := s3.region()):
        # The region may come from a profile, which the executors may lack.
        variables.setdefault("AWS_REGION", region)
    for group in _VARIABLE_GROUPS:
        if any(f"spark.executorEnv.{name}" in configured for name in group):
            variables = {name: value for name, value in variables.items() if name not in group}
    settings = {f"spark.executorEnv.{name}": value for name, value in variables.items()}
    return settings | {site.REDACTION: _SECRET_NAMES}
