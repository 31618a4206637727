"""Plays held-out seeds with the likeliest actions. One at a time, so that a reward depends only on the weights."""

import io

import numpy as np
import torch
from PIL import Image

from rljob.episodes import Episode
from rljob.gym.env_adapters import EnvAdapter
from rljob.gym.env_instance import EnvInstance
from rljob.gym.policy import Policies
from rljob.gym.policy_mapping import PolicyMapping
from rljob_api import redaction
from rljob_api.spec import GymSpec

MOST_FRAMES, WIDEST_FRAME, FRAME_MILLISECONDS = 300, 400, 40


class VideoRecorder:
    """A long episode is thinned evenly."""

    def __init__(self) -> None:
        self._frames: list[Image.Image] = []
        self._every, self._seen = 1, 0
        self.trouble: str | None = None

    def add(self, world: EnvAdapter) -> None:
        if self._seen % self._every == 0 and not self.trouble:
            try:
                (frame := Image.fromarray(np.asarray(world.frame(), np.uint8))).thumbnail((WIDEST_FRAME, WIDEST_FRAME))
                self._frames.append(frame)
            except Exception as error:  # It is the user's code, and the episode's reward does not depend on it.
                self.trouble = redaction.hide(f"render() gives no image: {type(error).__name__}: {error}")
        if len(self._frames) > MOST_FRAMES:
            self._frames, self._every = self._frames[::2], 2 * self._every
        self._seen += 1

    def gif(self) -> bytes | None:
        if not self._frames:
            return None
        first, *rest = self._frames
        first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=FRAME_MILLISECONDS, loop=0)
        return file.getvalue()


class Evaluator:
    def __init__(self, spec: GymSpec, roster: PolicyMapping, folder: str | None) -> None:
        self._spec, self._roster, self._policies = spec, roster, Policies.of(roster, spec.network)
        self._stages = [EnvInstance(each, folder, spec.evaluation.video) for each in spec.environments]
        self.calls = 0

    @torch.inference_mode()
    def play(self, weights: bytes) -> tuple[list[Episode], dict[str, bytes]]:
        """With a GIF for each environment, if those are wanted."""
        self._policies.load(weights)
        episodes, videos = [], {}
        for stage in self._stages:
            film = VideoRecorder() if self._spec.evaluation.video else None
            episodes += [self._episode(stage, seed, None if seed else film) for seed in range(self._spec.held_out)]
            if film and film.trouble:
                print(f"In environment {stage.environment.name}, {film.trouble}")
            if film and (gif := film.gif()):
                videos[stage.environment.name] = gif
        return episodes, videos

    def close(self) -> None:
        for stage in self._stages:
            stage.close()

    def _episode(self, stage: EnvInstance, seed: int, film: VideoRecorder | None) -> Episode:
        try:
            stage.begin(seed, "eval")
            while True:
                assert stage.world
                self.calls += 1
                if film:
                    film.add(stage.world)
                actions = {}
                for agent, seen in stage.waiting.items():
                    policy = self._policies[self._roster.policy_of(stage.environment, stage.world, agent)]
                    [actions[agent]] = policy.actions_by_row(
                        policy.best_actions([torch.from_numpy(each[None]) for each in seen])
                    )
                if reason := stage.step(actions).stop_reason:
                    return stage.ended(reason)
        except (Exception, SystemExit) as error:
            self.calls += 1
            return stage.failed(error)
