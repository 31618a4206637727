"""Isolated sandboxes in which the model's code and agents run.

The driver keeps a `pool.SandboxPool`, whose sandboxes are pods (`kubernetes`) or local processes (`bubblewrap`).
Workers lease them from the driver's `broker` through a `client.SandboxClient`. A worker then talks directly to the
helper, which is the `rljob_sandbox` server inside each sandbox.
"""
