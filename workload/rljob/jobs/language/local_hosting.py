"""Loads reward models in this process, for the preflight's probes and for `rljob score`, which have no actors."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch

from rljob.episodes import Reply
from rljob.inference.classifier_engine import ClassifierConfig, ClassifierEngine, ClassifierInput, Logits
from rljob.inference.engine import EngineConfig, SampleRequest, ScoreRequest
from rljob.inference.replicas import HostedModel, Replica
from rljob.inference.transformers_engine import TransformersEngine
from rljob.models.classifier import MIN_BF16_PARAMETERS
from rljob.models.frozen import FrozenPlan, blaming

# The preflight loads classifiers with at most this many parameters in all, which its pod's default memory holds.
MAX_PROBED_PARAMETERS = 100_000_000


def small_enough_to_probe(plans: Iterable[FrozenPlan]) -> set[str]:
    """Returns the keys of the models that the preflight loads. A judge would take it too long at any size."""
    keys = set()
    parameters = 0
    for plan in sorted(plans, key=lambda plan: plan.shape.parameters):
        if plan.is_classifier and parameters + plan.shape.parameters <= MAX_PROBED_PARAMETERS:
            keys.add(plan.source.key)
            parameters += plan.shape.parameters
    return keys


@contextlib.contextmanager
def hosting(
    plans: Iterable[FrozenPlan], loaded: Collection[str], use_gpu: bool = False
) -> Iterator[dict[str, HostedModel]]:
    """Yields a client of each reward model, by its key.

    Only the models whose keys are in `loaded` can be called. `use_gpu` puts those that ask for a GPU on the first one.
    """
    with contextlib.ExitStack() as stack:
        models = {}
        for plan in plans:
            source = plan.source
            if source.role != "reward":
                continue
            if source.key not in loaded:
                models[source.key] = HostedModel(plan, is_loaded=False)
                continue
            gpu = use_gpu and bool(source.hosting and source.hosting.gpus) and torch.cuda.is_available()
            with blaming(source.field):
                engine = stack.enter_context(contextlib.closing(_LocalEngine(plan, gpu)))
            models[source.key] = HostedModel(plan, [Replica(engine.generate, engine.classify, engine.score)])
        yield models


class _LocalEngine:
    """One model in transformers, with the calls of a `Replica`."""

    def __init__(self, plan: FrozenPlan, gpu: bool) -> None:
        bf16 = gpu and torch.cuda.is_bf16_supported()
        threads = torch.get_num_threads()
        self._engine: ClassifierEngine | TransformersEngine
        if plan.is_classifier:
            bf16 = bf16 and plan.shape.parameters >= MIN_BF16_PARAMETERS
            self._engine = ClassifierEngine(ClassifierConfig(plan.files, gpu, bf16, threads))
        else:
            self._engine = TransformersEngine(EngineConfig(plan.files, plan.max_length, bf16, threads, int(gpu)))

    async def generate(self, request: SampleRequest) -> Reply:
        assert isinstance(self._engine, TransformersEngine)
        return await self._engine.generate(request)

    async def classify(self, inputs: Sequence[ClassifierInput]) -> list[Logits]:
        assert isinstance(self._engine, ClassifierEngine)
        return await self._engine.classify(inputs)

    async def score(self, request: ScoreRequest) -> list[float]:
        assert isinstance(self._engine, TransformersEngine)
        return await self._engine.score(request)

    def close(self) -> None:
        self._engine.close()
