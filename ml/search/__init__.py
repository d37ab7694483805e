"""`nearest`: exact nearest neighbours among the vectors of a table, found on the executors."""
