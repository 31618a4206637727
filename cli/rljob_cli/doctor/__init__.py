"""`rljob doctor`: checks that a cluster has everything that a job needs. `command` lists and runs the checks."""
