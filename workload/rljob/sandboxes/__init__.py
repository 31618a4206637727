"""Isolated sandboxes in which the model's code and agents run.

The driver keeps a `pool.SandboxPool`, whose sandboxes are pods (`kubernetes`) or local processes (`bubblewrap`).
Workers lease them from the driver's `broker` through a `client.SandboxClient`. A worker then talks directly to the
helper, which is the `rljob_sandbox` server inside each sandbox.

In this package, a *worker* is any process that leases sandboxes, such as a rollout worker or an entrypoint. A *phase*
is the setup, agent or verifier stage of a sandbox's use, each of which has its own egress setting.
"""
