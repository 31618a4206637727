"""Proves at the start of an attempt that the engines take the trainer's weights, and compute what the trainer does.

The trainer makes up an update and sends it. Each engine then samples a short reply to a short prompt, and to one past
each length at which the model's attention changes, and to one with an image if the job reads any. The trainer and the
model's reference attention score those tokens.
"""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rljob.actors.supervisor import ActorSupervisor
from rljob.algorithms.distribution import Distribution
from rljob.episodes import ModelInput, Row, Turn, to_rows
from rljob.images import images_of
from rljob.inference.engine import Decoding, SampleRequest
from rljob.jobs.language import image_checks
from rljob.jobs.language.actors import LanguageActors
from rljob.jobs.language.colocation import Colocation
from rljob.jobs.language.engine_actor import EngineActor
from rljob.jobs.language.plan import LanguagePlan
from rljob.jobs.language.trainer_actor import TrainerActor
from rljob.jobs.language.weight_sync import WeightSync
from rljob.training.messages import TrialMeasurement
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

log = logging.getLogger(__name__)
TEXT = (
    "The river rises in the hills north of the town, and reaches the sea after 140 miles. For many years its water "
    "drove the mills, where most people worked. When the railway came, they began to sell their cloth abroad."
)
REPLY_TOKENS = 24
# How far a prompt reaches past a boundary at most, and the longest boundary that is checked.
MAX_TOKENS_PAST_BOUNDARY = 256
MAX_BOUNDARY = 16_384
# The largest mean difference of log-probabilities that rounding explains, in fp32 and in bf16.
FP32_TOLERANCE = 0.01
BF16_TOLERANCE = 0.25
# With any of these in spec.inference.engineArgs, the user has asked for an engine that computes differently.
APPROXIMATING_ARGUMENTS = {"quantization", "kv_cache_dtype", "dtype"}


@dataclass(frozen=True)
class Gaps:
    """Mean absolute differences between the log-probabilities of one reply."""

    length: int
    """The number of tokens in the prompt and the reply."""
    engine: float
    """Between the engine and the reference attention."""
    trainer: float
    """Between the trainer and the reference attention."""
    engine_to_original: float
    """Between the engine and the policy without the update."""
    update: float
    """Between the policy with the update and without it."""
    has_image: bool = False


def run(
    plan: LanguagePlan,
    actors: LanguageActors,
    colocation: Colocation,
    weight_sync: WeightSync,
    supervisor: ActorSupervisor,
) -> bool:
    """Fails the job if an engine or the trainer is wrong. Afterwards the engines need the policy's weights again.

    Returns whether the trainer replays the engines' routing.
    """
    requests = _requests(plan)
    actors.wait_for_ranks(actors.call_ranks(TrainerActor.start_trial_update))
    weight_sync.send(0)
    colocation.switch_to("engines")
    # Every engine gets the short prompt. They all run the same code, so one is enough for the others.
    asked = [(engine, requests[0]) for engine in actors.serving_engines]
    asked += [(engine, request) for engine in actors.serving_engines[:1] for request in requests[1:]]
    replies = supervisor.wait([engine.call(EngineActor.generate, request) for engine, request in asked])
    turns = [Turn.create(request.prompt, reply) for (_, request), reply in zip(asked, replies, strict=True)]
    rows = [row for turn in turns for row in to_rows([turn])]
    colocation.switch_to("trainer")
    replays_routing = plan.wants_routing_replay and _start_routing_replay(plan, actors, rows)
    measurement = actors.wait_for_ranks(actors.call_ranks(TrainerActor.finish_trial_update, rows))

    all_gaps = _gaps(rows, measurement)
    log.info(
        "A trial update moved log-probabilities by %.3f. The engines are within %.4f of the reference attention, "
        "and the trainer within %.4f.",
        max(gaps.update for gaps in all_gaps),
        max(gaps.engine for gaps in all_gaps),
        max(gaps.trainer for gaps in all_gaps),
    )
    is_approximate = bool(APPROXIMATING_ARGUMENTS & plan.spec.inference.engine_args.keys())
    for gaps in all_gaps:
        if problem := find_problem(gaps, plan.resolved.engine == "vllm", actors.any_bf16, is_approximate):
            raise Failure(Reason.MODEL_MISMATCH, problem)
    return replays_routing


def _start_routing_replay(plan: LanguagePlan, actors: LanguageActors, rows: Sequence[Row]) -> bool:
    """Has the trainer replay the engines' routing, and returns whether it can. Fails if spec.trainer requires it."""
    obstacle = actors.wait_for_ranks(actors.call_ranks(TrainerActor.start_routing_replay, rows))
    if not obstacle:
        log.info("The trainer replays the engines' routing.")
        return True
    message = f"The trainer cannot replay the engines' routing: {obstacle}."
    if plan.resolved.engine == "vllm" and not plan.spec.engines_have_gpus:
        message += " On a CPU, only spec.inference.engine: transformers reports it."
    if plan.spec.trainer.routing_replay:
        raise Failure(Reason.MODEL_MISMATCH, f"{message} Remove spec.trainer.routingReplay to train without it.")
    log.warning("%s It chooses its own experts.", message)
    return False


def find_problem(gaps: Gaps, is_vllm: bool, bf16: bool, is_approximate: bool) -> str | None:
    """Returns what is wrong, or None. `is_approximate` means that the engine need not compute what the trainer does."""
    # Rounding errors grow with the update, which makes the model less sure of itself.
    tolerance = max(BF16_TOLERANCE, gaps.update / 3) if bf16 else FP32_TOLERANCE
    engine_fix = " Set spec.inference.engine to transformers." if is_vllm else ""
    row = f"a row of {gaps.length} tokens{' with an image' if gaps.has_image else ''}"
    if not gaps.trainer <= tolerance:
        return (
            f"In {row}, the trainer's log-probabilities are {gaps.trainer:.3f} from those of "
            "the model's reference attention. Lower spec.model.maxLength below that, or use another model."
        )
    if gaps.update > FP32_TOLERANCE / 10 and gaps.engine_to_original < gaps.engine / 2:
        return (
            f"An engine does not take the trainer's weights: after an update its log-probabilities are "
            f"{gaps.engine:.3f} from the new policy, and {gaps.engine_to_original:.3f} from the old one.{engine_fix}"
        )
    if not gaps.engine <= tolerance and not is_approximate:
        return (
            f"After an update, in {row}, an engine's log-probabilities are {gaps.engine:.3f} "
            f"from the model's own, and rounding explains only {tolerance:.2f}. It computes this model differently, "
            f"or takes only some of the weights.{engine_fix}"
        )
    return None


def _requests(plan: LanguagePlan) -> list[SampleRequest]:
    """Returns a request with a short prompt, then one for each boundary that a row can cross, and for an image."""
    max_length = plan.resolved.max_length
    reply_tokens = min(REPLY_TOKENS, max_length // 2)
    room = max_length - reply_tokens
    tokens = plan.chat.encode(plan.chat.tokenizer.bos_token or "")[:1] + plan.chat.encode(TEXT)
    lengths = [min(len(tokens), REPLY_TOKENS, room)]
    for boundary in plan.model_plan.boundaries:
        if boundary < min(max_length, MAX_BOUNDARY):
            lengths.append(min(2 * boundary, boundary + MAX_TOKENS_PAST_BOUNDARY, room))
    # A repeated text would be so predictable that no mistake would show.
    tokens += random.Random(0).choices(tokens[1:], k=max(lengths))
    decoding = Decoding(Distribution(), reply_tokens, returns_experts=plan.wants_routing_replay)
    requests = [SampleRequest(ModelInput(tuple(tokens[:length])), decoding, 0) for length in dict.fromkeys(lengths)]
    if plan.model.reads_images:
        messages = image_checks.sample_messages()
        prompt = plan.chat.to_input(plan.chat.render(messages), images_of(messages))
        fitting = replace(decoding, max_new_tokens=min(reply_tokens, max_length - len(prompt)))
        requests.append(SampleRequest(prompt, fitting, seed=0))
    return requests


def _gaps(rows: Sequence[Row], measurement: TrialMeasurement) -> list[Gaps]:
    def distance(first: Sequence[float], second: Sequence[float]) -> float:
        return float(np.abs(np.subtract(first, second)).mean())

    all_gaps = []
    start = 0
    for row in rows:
        tokens = slice(start, start + len(row.log_mu_N))
        start = tokens.stop
        sampled = row.log_mu_N.tolist()
        all_gaps.append(
            Gaps(
                length=len(row),
                engine=distance(sampled, measurement.reference[tokens]),
                trainer=distance(measurement.updated[tokens], measurement.reference[tokens]),
                engine_to_original=distance(sampled, measurement.original[tokens]),
                update=distance(measurement.updated[tokens], measurement.original[tokens]),
                has_image=bool(row.images),
            )
        )
    return all_gaps
