"""The test harness of the `code` reward, which runs in a sandbox on Python 3.8 with only the standard library.

The tests run in the *test process*, and the reply's code in a forked *solution process*, so that the code can neither
read the tests nor make them exit successfully. The two call each other through a `Channel`, which copies plain data and
represents other objects by proxies. The test process's exit code is the verdict.

The whole package is sent to the sandbox as one command-line argument, which Linux limits to 128 KiB.
"""

# The exit codes of the test process.
PASSED = 77
FAILED = 1
# The tests could not be prepared, for example because the image lacks a library that they import.
CANNOT_RUN = 78
# The solution process got SIGKILL, as when its node is low on memory. Shells use the same code.
KILLED = 137
