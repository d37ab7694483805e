"""What `ndspark ingest` reads. Each source is checked first, then read by the executors."""
