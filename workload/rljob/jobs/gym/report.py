"""Describes a Gymnasium or PettingZoo job for the command line."""

from rljob.gym import spaces
from rljob.jobs.base import JobDescription, Line
from rljob.jobs.gym.plan import GymPlan
from rljob_api.base import Json


def headline(plan: GymPlan) -> str:
    spec = plan.spec
    transitions = spec.algorithm.with_gym_defaults(images=False).transitions_per_step
    work = f"ppo, {spec.steps} steps of {transitions:,} transitions" if spec.steps else "one evaluation"
    count = len(plan.policy_mapping.policies)
    networks = f"{count} networks" if count > 1 else "A network"
    return f"{networks} ({plan.resolved.parameters:,} parameters): {work}"


def describe(plan: GymPlan) -> JobDescription:
    reports = [_environment_report(name, plan) for name in plan.policy_mapping.agents]
    return JobDescription(reports, [line for report in reports for line in _format_report(report)])


def _environment_report(name: str, plan: GymPlan) -> Json:
    """Returns what `rljob check` reports of an environment: the agents and spaces of each of its policies."""
    policy_by_agent = plan.policy_mapping.agents[name]
    policies = {}
    for policy in dict.fromkeys(policy_by_agent.values()):
        agents = [agent for agent in policy_by_agent if policy_by_agent[agent] == policy]
        policy_spaces = {kind: str(spaces.from_json(space)) for kind, space in plan.policy_mapping.policies[policy]}
        policies[policy] = {"agents": agents, **policy_spaces}
    return {"name": name, "tasks": None, "heldOut": plan.spec.evaluation_episodes, "sample": None, "policies": policies}


def _format_report(report: Json) -> list[Line]:
    lines = [
        Line(f"\n{report['name']}", "bold"),
        Line(f"  A new seed for every episode, and {report['heldOut']} held out."),
    ]
    for policy in report["policies"].values():
        lines.append(Line(f"  One network for: {', '.join(policy['agents']):.300}"))
        lines.append(Line(f"    Observations: {policy['observations']:.500}\n    Actions: {policy['actions']:.500}"))
    return lines
