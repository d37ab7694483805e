"""The jobs of the `ndspark` command, one module each.

A module's name is the job's name. Its function `command` runs the job, and Typer makes the flags
and the help text from that function's signature and docstring.
"""
