"""Runs the `rljob` command as `python -m rljob_cli`."""

from rljob_cli.app import main

main()
