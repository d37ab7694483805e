"""One module for each job. Its function `command` is the job, and its signature the flags."""
