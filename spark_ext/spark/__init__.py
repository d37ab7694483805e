"""The code that needs a running Spark: sessions, files for executors, and tables as DataFrames."""
