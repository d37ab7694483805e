"""`ndspark predict --key`: leave each key in the output once, with the result for its inputs.

The output table is the job's only state. Its keys say which rows are done, its columns' metadata
says which model scored them, and its rows hold their inputs, or else hashes of those (`inputs`).

A job holds the output's write lock from start to end. `same_job` checks the output's schema, and
`keys` compares its rows with the source's. `spot_check` covers an output that has no record of its
inputs. `job` then scores again what has no result, and adds the missing keys in `rounds`.
"""
