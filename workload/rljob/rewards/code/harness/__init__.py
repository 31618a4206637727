"""Runs a task's tests in one process, and the code that they test in another.

That code can then neither read the tests nor end them with success. The exit code is the verdict.
"""

PASSED, FAILED, CANNOT_RUN = 77, 1, 78
# As a shell reports SIGKILL, which is how a node that is short of memory ends a process.
KILLED = 137
