"""No message shows a secret from an address, and onnxruntime reports to nobody."""

import logging
import os
import subprocess
import sys

import pytest

from ndspark.jobs.commands import inspect
from ndspark.spark_ext import UserError


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("http://ada:SECRET@host:80/a", "http://***@host:80/a"),
        ("postgresql+psycopg://ada:SE@CR/ET@host/db", "postgresql+psycopg://***@host/db"),
        ("/home/https:/ada:SECRET@host/m.onnx", "/home/https:/***@host/m.onnx"),
        ("https://SECRET@host/a", "https://***@host/a"),
        ("url: /a?sv=1&sig=SE%2BCRET&se=2", "url: /a?sv=1&sig=***&se=2"),
        ("'s3://b/a?X-Amz-Signature=SECRET'", "'s3://b/a?X-Amz-Signature=***'"),
        ("sc://host/;token=SECRET;user_id=ada", "sc://host/;token=***;user_id=ada"),
        ("abfss://box@account.dfs.core.windows.net/t", None),
        ("http://host:80/photo@2x.png", None),
        ("models:/name@champion", None),
    ],
)
def test_an_error_hides_only_the_secret(address, shown):
    assert str(UserError(f"cannot open {address} now")) == f"cannot open {shown or address} now"


def test_a_command_hides_secrets_in_logs_usage_errors_and_tracebacks(cli, monkeypatch):
    address = "https://ada:" + "SECRET@host/t"
    mistaken = cli("inspect", "t", address)
    assert mistaken.code == 2 and "***@host" in mistaken.err

    def command():
        """Fail with a secret in the message."""
        logging.lastResort.handle(logging.makeLogRecord({"msg": f"retrying {address}"}))
        raise RuntimeError(address)

    monkeypatch.setattr(inspect, "command", command)
    failed = cli("inspect")
    assert failed.code == 1 and failed.err.count("https://***@host/t") == 2
    assert "SECRET" not in mistaken.err + failed.err


@pytest.mark.parametrize(("chosen", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_before_onnxruntime_loads(chosen, expected):
    """The child never loads onnxruntime, so nothing could be sent."""
    code = """
import os, sys, ndspark
from ndspark.spark_ext import telemetry
assert "onnxruntime" not in sys.modules
print(os.environ["ORT_DISABLE_TELEMETRY"], *telemetry.executor_settings().values())
"""
    others = {name: value for name, value in os.environ.items() if "ORT_DISABLE" not in name}
    printed = subprocess.check_output([sys.executable, "-c", code], env=others | chosen, text=True)
    assert printed.split() == [expected] * 2
