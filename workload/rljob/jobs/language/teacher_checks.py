"""Checks that a teacher can score the policy's tokens. It reads exactly the ids that the policy read and sampled."""

from collections.abc import Collection

from rljob.jobs.base import Notice
from rljob.models import template_markup
from rljob.models.chat import ChatTokenizer
from rljob.models.frozen import FrozenPlan, blaming
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import LanguageSpec, ModelSpec

CONVERSATION = [
    {"role": "user", "content": "QUESTION"},
    template_markup.assistant_message("REPLY"),
    {"role": "user", "content": "QUESTION"},
]


def check(spec: LanguageSpec, teacher: FrozenPlan, policy: ChatTokenizer, max_length: int, notice: Notice) -> None:
    """Refuses a teacher whose scores would be meaningless, and gives a notice if they may be worse than they could."""
    settings = ModelSpec(name=teacher.files.name).updated(
        trust_remote_code=teacher.files.trust_remote_code,
        chat_template_args=spec.model.chat_template_args,
    )
    with blaming(teacher.source.field):
        chat = ChatTokenizer(teacher.files.without_weights(), settings)
    _require_same_vocabulary(policy, chat)
    _require_common_end(policy, chat, spec.sampling.stop)
    if teacher.max_length < max_length:
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.teacher reads only {teacher.max_length} tokens, and an episode may have {max_length}. "
            f"Set spec.model.maxLength to {teacher.max_length} or less.",
        )
    as_policy, as_teacher = (_sample_prompt(tokenizer) for tokenizer in (policy, chat))
    if chat.has_template and as_teacher and as_policy != as_teacher:
        notice(
            f"spec.teacher reads conversations as the policy's chat template writes them, {as_policy!r:.300}, and its "
            f"own template writes {as_teacher!r:.300}. To use the teacher's, copy it to spec.model.chatTemplate."
        )


def require_use(spec: LanguageSpec, loss_arguments: Collection[str]) -> None:
    """Refuses a loss function that asks for a missing teacher, and a teacher that nothing uses."""
    if spec.mode != "train":
        return
    function = f"spec.algorithm.loss.function {spec.algorithm.loss.function}"
    is_asked_for = "teacher_log_probs" in loss_arguments
    if is_asked_for and not spec.teacher:
        raise Refusal(Reason.INVALID_FUNCTION, f"{function} takes teacher_log_probs, which needs spec.teacher.")
    if spec.teacher and not (is_asked_for or spec.algorithm.teacher_weight):
        raise Refusal(
            Reason.INVALID_SPEC,
            f"Nothing uses spec.teacher, as {function} has no parameter teacher_log_probs. "
            "Add that, or set spec.algorithm.advantage.teacherWeight, or remove the teacher.",
        )


def _require_same_vocabulary(policy: ChatTokenizer, teacher: ChatTokenizer) -> None:
    """Refuses a teacher for which any of the policy's ids is another token, or none. It may have further tokens."""
    teacher_tokens = {token_id: token for token, token_id in teacher.tokenizer.get_vocab().items()}
    policy_tokens = {token_id: token for token, token_id in policy.tokenizer.get_vocab().items()}
    differing = sorted(token_id for token_id, token in policy_tokens.items() if teacher_tokens.get(token_id) != token)
    if not differing:
        return
    first = differing[0]
    meaning = repr(teacher_tokens[first]) if first in teacher_tokens else "no token"
    raise Refusal(
        Reason.INVALID_MODEL,
        f"spec.teacher.name has another vocabulary than the policy: {len(differing):,} of {len(policy_tokens):,} ids "
        f"differ, such as {first}, which is {policy_tokens[first]!r} for the policy and {meaning} for the teacher. "
        "Choose a teacher with the same tokenizer, or train on the teacher's replies with sft.",
    )


def _require_common_end(policy: ChatTokenizer, teacher: ChatTokenizer, stop_strings: Collection[str]) -> None:
    """Refuses a teacher that ends its replies with a token at which the policy does not stop.

    It would penalise the policy's own end token, so the replies would grow until they reach their limit.
    """
    # A chat model's files often also name the end of a document, with which it ends no reply.
    teacher_ends = teacher.markup.end_tokens or teacher.end_texts
    if not teacher_ends or set(teacher_ends) & {*policy.end_texts, *stop_strings}:
        return
    teacher_end = teacher_ends[0]
    raise Refusal(
        Reason.INVALID_MODEL,
        f"spec.teacher ends a reply with {teacher_end!r}, and the policy's replies end only at "
        f"{', '.join(map(repr, policy.end_texts)) or 'their limit'}, so the policy would learn never to stop. "
        f"Copy the teacher's chat template to spec.model.chatTemplate, or add {teacher_end!r} to spec.sampling.stop.",
    )


def _sample_prompt(chat: ChatTokenizer) -> str:
    """Returns a short conversation as the template writes it, or an empty string if the template fails on it."""
    return template_markup.try_render(chat.apply_template, CONVERSATION, generation_prompt=True)
