from contextlib import suppress

import pytest

from ndspark.spark_ext import UserError, files, session
from ndspark.spark_ext.errors import require
from ndspark.spark_ext.spark import jvm, sessions


@pytest.mark.parametrize(
    ("banner", "message"),
    [
        (None, "no java in JAVA_HOME"),
        ('java version "1.8.0_402"', "is Java 8"),
        ('openjdk version "11.0.2" 2019-01-15', "is Java 11"),
        ("Unable to locate a Java Runtime", "does not run"),
    ],
)
def test_missing_or_old_java_gets_one_line(tmp_path, monkeypatch, banner, message):
    if banner:
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin" / "java").write_text(f"#!/bin/sh\necho '{banner}' >&2")
        (tmp_path / "bin" / "java").chmod(0o755)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(UserError, match=rf"^Spark needs Java 17 or later, .*{message}.*$"):
        jvm._check_java()


def test_a_running_session_is_reused_but_not_passed_off_as_another(spark):
    assert session(conf={"spark.ndspark.test": 1}) is spark
    assert spark.conf.get("spark.ndspark.test") == "1"
    with pytest.raises(UserError, match=r"running on local\[2\], not local\[5\]"):
        session("local[5]")
    assert session("local[2]", {"spark.master": "local[5]"}) is spark


def test_one_process_at_a_time_fetches_jars(tmp_path):
    def is_free():
        with suppress(BlockingIOError), files.locked(tmp_path, wait=False):
            return True

    with jvm._download_lock("org.a:b:1.0", tmp_path):
        assert not is_free()
    files.write_bytes(tmp_path / "jars" / "org.a_b-1.0.jar", b"")
    with jvm._download_lock("org.a:b:1.0", tmp_path):
        assert is_free()


def test_register_keeps_the_users_own_settings(spark):
    own = spark.newSession()
    own.conf.set("parquet.block.size", "1000000")
    sessions.register(own)
    assert own.conf.get("parquet.block.size") == "1000000"
    assert own.conf.get("parquet.page.size.row.check.min") == "1"


def test_a_missing_extra_gives_its_install_command():
    with pytest.raises(UserError, match=r"pip install '\.\[media\]'"):
        require("not_installed_anywhere", "media")


def test_uris_have_one_spelling():
    assert files.normalize("s3a://bucket/a b/") == "s3://bucket/a b"
    assert files.for_spark("s3://bucket/t") == "s3a://bucket/t"
    assert files.normalize("file:///data/a%20b") == "/data/a b"
    with pytest.raises(UserError) as error:
        files.normalize("s3a://id:sec/ret@bucket/t")
    assert "sec" not in str(error.value).replace("its secret", "")
