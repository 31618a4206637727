"""The ports that a job's pods listen on. On the host network, each role of each job gets its own block of ports."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

from rljob_api import sync
from rljob_api.launch import FIRST_PORT

# The blocks lie between the ports that Ray gives its workers and the range of NodePort Services.
FIRST_HOST_PORT = 20_000
BLOCK_SIZE = 10
BLOCK_COUNT = 1000
POD_ROLES = ("head", "driver", "trainer", "inference", "rollout", "reward", "teacher")
# Fixed, since a driver must find the ports of a head that an earlier operator has started.
BLOCKS_BETWEEN_JOBS = 5
# The bash command of `Ports.prelude`, which substitutes the agent's port for PORT.
_WRITE_AGENT_PORT = (
    "{ (for _ in {1..900}; do sleep 1; for file in /proc/[0-9]*/cmdline; do"
    " mapfile -d '' words <$file && [[ ${words[*]} =~ --node_id=([0-9a-f]+).*--session_dir=([[:graph:]]+) ]]"
    " && to=${BASH_REMATCH[2]}/dashboard_agent_listen_port_${BASH_REMATCH[1]}"
    " && printf PORT >$to.new && mv -n $to.new $to && exit; done; done) &>/dev/null & }"
)


@dataclass(frozen=True)
class Ports:
    """The ports of one pod. The defaults apply to a pod that is not on the host network."""

    # The ports of Ray's agents are fixed. Otherwise the raylet waits 15 s for the agents to pick their own, and exits
    # if a busy node takes longer.
    agent: int = 52365
    agent_grpc: int = 8701
    runtime_env: int = 8702
    ray_metrics: int = 8080
    # Ports of the Ray head.
    gcs: int = 6379
    client: int = 10001
    dashboard: int = 8265
    # Ports of the driver.
    sync: int = sync.PORT
    metrics: int = 8710

    @classmethod
    def starting_at(cls, first: int) -> Self:
        """Returns consecutive ports, starting at `first`."""
        return cls(*range(first, first + len(fields(cls))))

    @classmethod
    def from_env(cls, variables: Mapping[str, str]) -> Self:
        """Returns a driver's ports, given its environment variables."""
        first = variables.get(FIRST_PORT, "")
        return cls.starting_at(int(first)) if re.fullmatch("2[0-9]{4}", first) else cls()

    @classmethod
    def on_host(cls, job_uid: str, role: str) -> Self:
        """Returns the ports of a role's pods on the host network, from a block that a hash of the job's UID selects."""
        block = zlib.crc32(job_uid.encode()) * BLOCKS_BETWEEN_JOBS + POD_ROLES.index(role)
        return cls.starting_at(FIRST_HOST_PORT + BLOCK_SIZE * (block % BLOCK_COUNT))

    @property
    def is_relocated(self) -> bool:
        """Whether these ports differ from the defaults."""
        return self != Ports()

    @property
    def ray_start_options(self) -> dict[str, str]:
        """The options that make `ray start` use these ports."""
        fixed = {
            "dashboard-agent-listen-port": self.agent,
            "dashboard-agent-grpc-port": self.agent_grpc,
            "runtime-env-agent-port": self.runtime_env,
            "metrics-export-port": self.ray_metrics,
        }
        # Two raylets on one host would assign the same ports from a range. Without a range, the kernel picks them.
        worker_range = {"min-worker-port": 0, "max-worker-port": 0} if self.is_relocated else {}
        return {name: str(port) for name, port in (fixed | worker_range).items()}

    @property
    def prelude(self) -> str:
        """A bash command to run before `ray start`, which tells the raylet the port of its dashboard agent.

        `ray start` passes the raylet all of its agents' ports except this one, which the raylet expects to find in a
        file. The command waits in the background for a raylet to appear, and then writes that file.
        """
        return _WRITE_AGENT_PORT.replace("PORT", str(self.agent))
