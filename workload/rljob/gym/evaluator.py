"""Evaluates the policies on held-out seeds."""

import torch

from rljob.episodes import Episode
from rljob.gym.env_instance import EnvInstance
from rljob.gym.policy import Policies
from rljob.gym.policy_mapping import PolicyMapping
from rljob.gym.video import VideoRecorder
from rljob_api.spec import GymSpec


class GymEvaluator:
    """Runs episodes with the most likely actions, one at a time, so that their rewards depend only on the weights."""

    def __init__(self, spec: GymSpec, mapping: PolicyMapping, code_folder: str | None) -> None:
        self._spec = spec
        self._mapping = mapping
        self._policies = Policies.of(mapping, spec.network)
        self._instances = [
            EnvInstance(environment, code_folder, video=spec.evaluation.video) for environment in spec.environments
        ]
        self.calls = 0
        """A count of calls into environments, for the progress watchdog. It stops rising if one of them hangs."""

    @torch.inference_mode()
    def evaluate(self, weights: bytes) -> tuple[list[Episode], dict[str, bytes]]:
        """Runs every held-out seed of every environment with those weights.

        Returns the episodes and, with spec.evaluation.video, a GIF of each environment's first episode by its name.
        """
        self._policies.load(weights)
        episodes = []
        videos = {}
        for instance in self._instances:
            recorder = VideoRecorder() if self._spec.evaluation.video else None
            for seed in range(self._spec.evaluation_episodes):
                episodes.append(self._run_episode(instance, seed, recorder if seed == 0 else None))
            if recorder is None:
                continue
            if recorder.error:
                print(f"In environment {instance.environment.name}, {recorder.error}")
            if gif := recorder.gif():
                videos[instance.environment.name] = gif
        return episodes, videos

    def close(self) -> None:
        for instance in self._instances:
            instance.close()

    def _run_episode(self, instance: EnvInstance, seed: int, recorder: VideoRecorder | None) -> Episode:
        try:
            instance.reset(seed, "eval")
            while True:
                assert instance.env
                self.calls += 1
                if recorder:
                    recorder.add(instance.env)
                actions = {}
                for agent, observation in instance.observations.items():
                    policy = self._policies[self._mapping.policy_of(instance.environment, instance.env, agent)]
                    batch = [torch.from_numpy(leaf[None]) for leaf in observation]
                    [actions[agent]] = policy.actions_by_row(policy.best_actions(batch))
                if stop_reason := instance.step(actions).stop_reason:
                    return instance.finished_episode(stop_reason)
        except (Exception, SystemExit) as error:
            self.calls += 1
            return instance.abort_episode(error)
