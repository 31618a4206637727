"""Runs the groups of a language job's held-out tasks."""

from collections.abc import Iterator, Mapping, Sequence

from rljob import seeds
from rljob.envs.tasks import TaskSplits
from rljob.episodes import Episode
from rljob.jobs.language.dispatcher import RolloutDispatcher
from rljob.jobs.language.plan import LanguagePlan
from rljob.rollout.worker import GroupRequest


def requests(plan: LanguagePlan, splits: Mapping[str, TaskSplits], step: int) -> Iterator[GroupRequest]:
    """Yields a request for each held-out task. A task has the same seed in every evaluation."""
    spec = plan.spec
    for environment in spec.environments:
        tasks = splits[environment.name].held_out if environment.has_rewards else ()
        decoding = plan.decoding_for(plan.evaluation_sampling(environment))
        samples = spec.evaluation_samples(environment)
        for index in range(len(tasks)):
            seed = seeds.derive(spec.seed, environment.name, index)
            yield GroupRequest(tasks[index], samples, decoding, seed, step)


def run(dispatcher: RolloutDispatcher, requests: Sequence[GroupRequest]) -> list[Sequence[Episode]]:
    """Returns each request's episodes. A group with lost episodes is run once more, and only those are replaced."""
    groups = _run_groups(dispatcher, requests)
    # Any episodes beyond a group's size are failed tries, which the rollout worker has already repeated.
    members = [group[: request.size] for request, group in zip(requests, groups, strict=True)]
    incomplete = [index for index, episodes in enumerate(members) if any(episode.lost for episode in episodes)]
    reruns = _run_groups(dispatcher, [requests[index] for index in incomplete])
    for index, rerun in zip(incomplete, reruns, strict=True):
        pairs = zip(members[index], rerun, strict=False)
        groups[index] = [retry if original.lost else original for original, retry in pairs]
    return groups


def _run_groups(dispatcher: RolloutDispatcher, requests: Sequence[GroupRequest]) -> list[Sequence[Episode]]:
    groups = [dispatcher.start(request) for request in requests]
    finished = dispatcher.wait_for(groups, len(groups))
    return dispatcher.release(finished)
