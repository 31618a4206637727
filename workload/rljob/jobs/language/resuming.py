"""Decides which earlier checks, resolved values and scoring rules still apply when a language-model job resumes."""

from rljob.envs import registry
from rljob.jobs.inputs.previous_run import PreviousRun
from rljob.jobs.language import model_plan
from rljob.runs import spec_diff
from rljob.usercode.bundle import is_same_code
from rljob_api.spec import LanguageSpec
from rljob_api.spec.editable import EDITABLE_FIELDS
from rljob_api.status import Resolved


def unchanged_environments(previous: PreviousRun, spec: LanguageSpec, code_digest: str | None) -> set[str]:
    """Returns the names of the environments that are defined as in `previous`, whose preflight has accepted them."""
    resolved = previous.record.resolved
    if previous.is_origin and not is_same_code(resolved.code_digest, code_digest):
        return set()
    environments = registry.create_all(without_success_in(spec, resolved.without_success))
    old = {"environments": list(previous.record.environments.values())}
    new = {"environments": [environment.stored_settings() for environment in environments.values()]}
    redefined = {change.environment for change in spec_diff.between(old, new) if not change.is_within(EDITABLE_FIELDS)}
    return {name for name in environments if name not in redefined}


def carry_over_resolved(previous: PreviousRun, spec: LanguageSpec, unchanged: set[str]) -> Resolved:
    """Returns what the previous run resolved, as far as it applies to `spec` and its `unchanged` environments."""
    resolved = previous.record.resolved
    model = previous.record.spec.get("model", {})
    # A changed model is refused later, by its digest. Keeping the earlier commit for it would hide the change.
    is_same_model = (model.get("name"), model.get("revision")) == (spec.model.name, spec.model.revision)
    return resolved.updated(
        revision=resolved.revision if is_same_model else None,
        lora=model_plan.stored_lora(previous.record),
        without_success=[name for name in resolved.without_success if name in unchanged],
        paused=previous.paused_environments(spec),
    )


def without_success_in(spec: LanguageSpec, names: list[str]) -> LanguageSpec:
    """Returns the spec in which the rewards of the named environments do not decide success."""
    environments = [
        environment.without_success() if name in names else environment.settings
        for name, environment in registry.create_all(spec).items()
    ]
    return spec.updated(environments=environments)


def spec_under_rules(spec: LanguageSpec, rules: int) -> LanguageSpec:
    """Returns the spec with its rewards set to score as they did in edition `rules`. See `rljob.envs.rules`."""
    if rules > 1:
        return spec
    environments = registry.create_all(spec).values()
    return spec.updated(environments=[environment.settings_under_first_rules() for environment in environments])
