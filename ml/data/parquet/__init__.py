"""Read row groups of Parquet files, on disk or in a store, and check them for damage."""
