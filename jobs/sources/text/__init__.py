"""Text files as tables: CSV and TSV, JSON Lines, and plain lines."""
