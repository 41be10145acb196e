"""Images inside tar, zip and Parquet files, on a local disk or at an fsspec URL."""
