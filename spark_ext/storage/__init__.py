"""Open Parquet and Delta tables, and change them safely, from their files alone, with no JVM."""
