"""How a task finds a file that was shipped to its executor."""

from pyspark import SparkFiles

from ndspark.spark_ext.spark.ship import ShippedFile


def test_a_streams_task_finds_a_file_in_the_folder_of_its_connect_session(tmp_path, monkeypatch):
    """Spark points such a task at the folder above those of the sessions."""
    monkeypatch.setattr(SparkFiles, "getRootDirectory", lambda: str(tmp_path))
    (tmp_path / "session").mkdir()
    (tmp_path / "session" / "model.bin").write_bytes(b"weights")
    assert ShippedFile("model.bin").read() == b"weights"
