"""Rules for the source that import-linter cannot express."""

import ast
import re
from collections import Counter

from tests.support import manual

KIND_QUESTION = re.compile(
    r"\.(is_gym|is_language|entrypoint|dataset|gymnasium|pettingzoo|gym)$"
    r"|(environment|settings)\w*\.(text|agent)$"
    r"|^isinstance\(.*\b(Language|Gym|Entrypoint|Dataset|Text|Agent)(Spec|Plan|Kind|Environment)\b"
)
# The kinds themselves, and the places that declare or pick one.
KNOWS_KINDS = re.compile(
    r"workload/rljob/(jobs/(language|gym|entrypoint)/|jobs/registry|gym/|envs/(dataset|supervised|text|agent)/)"
    r"|workload/rljob/driver/score_replies"  # `rljob score` serves only datasets.
    r"|crds/rljob_api/(spec/|worker_groups)"
)
ENVIRONMENT_QUESTION = re.compile(r"\.(dataset|agent)$|(environment|settings)\.text$")


def questions(text, pattern=KIND_QUESTION):
    nodes = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute | ast.Call))
    return [ast.unparse(node) for node in nodes if pattern.search(ast.unparse(node))]


def test_no_shared_code_asks_which_kind_of_job_or_environment_it_has():
    asked = {path: questions(text) for path, text in manual.source().items() if not KNOWS_KINDS.match(path)}
    assert {path: found for path, found in asked.items() if found} == {}


def test_language_jobs_do_not_ask_which_kind_of_environment_they_have():
    texts = [text for path, text in manual.source().items() if path.startswith("workload/rljob/jobs/language/")]
    assert texts and [question for text in texts for question in questions(text, ENVIRONMENT_QUESTION)] == []


def test_such_questions_are_recognised():
    text = "spec.entrypoint or environment.text or isinstance(plan, GymPlan) or reply.text"
    assert sorted(questions(text)) == ["environment.text", "isinstance(plan, GymPlan)", "spec.entrypoint"]


def test_no_class_name_is_used_twice():
    names = Counter(name for text in manual.source().values() for name in re.findall(r"^class ([A-Z]\w*)", text, re.M))
    assert names and [name for name, count in names.items() if count > 1] == []
