"""The ports of a job's pods. On the host's network each role of each job has a block of its own."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

from rljob_api import sync
from rljob_api.launch import FIRST_PORT

# Between the ports that Ray gives its workers, and those of NodePort Services.
FIRST, BLOCK, BLOCKS = 20_000, 10, 1000
ROLES = ("head", "driver", "trainer", "inference", "rollout")
TELL_RAYLET = (
    "{ (for _ in {1..900}; do sleep 1; for file in /proc/[0-9]*/cmdline; do"
    " mapfile -d '' words <$file && [[ ${words[*]} =~ --node_id=([0-9a-f]+).*--session_dir=([[:graph:]]+) ]]"
    " && to=${BASH_REMATCH[2]}/dashboard_agent_listen_port_${BASH_REMATCH[1]}"
    " && printf PORT >$to.new && mv -n $to.new $to && exit; done; done) &>/dev/null & }"
)


@dataclass(frozen=True)
class Ports:
    # A raylet gives its agents 15 s to pick ports that it was not told, and dies if a busy node takes longer.
    agent: int = 52365
    agent_grpc: int = 8701
    runtime_env: int = 8702
    ray_metrics: int = 8080
    # Of the head.
    gcs: int = 6379
    client: int = 10001
    dashboard: int = 8265
    # Of the driver.
    sync: int = sync.PORT
    metrics: int = 8710

    @classmethod
    def starting_at(cls, first: int) -> Self:
        return cls(*range(first, first + len(fields(cls))))

    @classmethod
    def of(cls, variables: Mapping[str, str]) -> Self:
        """A driver's, as its variables give them."""
        first = variables.get(FIRST_PORT, "")
        return cls.starting_at(int(first)) if re.fullmatch("2[0-9]{4}", first) else cls()

    @classmethod
    def on_host(cls, job_uid: str, role: str) -> Self:
        block = zlib.crc32(job_uid.encode()) * len(ROLES) + ROLES.index(role)
        return cls.starting_at(FIRST + BLOCK * (block % BLOCKS))

    @property
    def moved(self) -> bool:
        return self != Ports()

    @property
    def of_ray(self) -> dict[str, str]:
        """Options of `ray start`."""
        fixed = {
            "dashboard-agent-listen-port": self.agent,
            "dashboard-agent-grpc-port": self.agent_grpc,
            "runtime-env-agent-port": self.runtime_env,
            "metrics-export-port": self.ray_metrics,
        }
        # Two raylets on one host would hand out the same ports of a range. With none, the kernel picks.
        free = {"min-worker-port": 0, "max-worker-port": 0} if self.moved else {}
        return {name: str(port) for name, port in (fixed | free).items()}

    @property
    def prelude(self) -> str:
        """For bash, before `ray start`, which tells the raylet all of its agents' ports but one.

        The raylet expects that one in a file. This writes it as soon as there is a raylet.
        """
        return TELL_RAYLET.replace("PORT", str(self.agent))
