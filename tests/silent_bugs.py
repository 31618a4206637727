"""Mutation tests for bugs that would ruin a run without raising an error.

Each bug is injected into a copy of the source, where the test that guards against it must fail.

python -m tests.silent_bugs [WORD]...    runs only the bugs whose names contain one of these words
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).parents[1] / "workload" / "rljob"


class Bug(NamedTuple):
    """Replacing the text `right` with `wrong` in `file`, a path relative to SOURCE, must make `test` fail."""

    name: str
    file: str
    right: str
    wrong: str
    test: str


EPISODES = "tests/integration/test_episodes.py::test_"
ENGINES = "tests/integration/test_engines.py::test_"
TRAINER = "tests/integration/test_trainer.py::test_"
LEARNING = "tests/integration/test_learning.py::test_"
ARCHITECTURES = "tests/integration/test_architectures.py::test_"
EVALUATION = "tests/integration/test_evaluation.py::test_"
GYM = "tests/integration/test_gym.py::test_"
EDITS = "tests/unit/test_run_edits.py::test_"
CHEATS = "tests/integration/test_cheats.py::test_cheats_score_0_and_honest_work_1"
EXACT_TOKENS = EPISODES + "the_sampled_tokens_are_trained_and_no_others"
SAME_GRADIENT = TRAINER + "gradient_is_the_same_however_the_step_is_split"
AGREE = ENGINES + "engine_and_trainer_agree_after_a_large_update"
ENGINES_EXPERTS = (
    "tests/integration/test_routing_replay.py::test_the_trainer_picks_the_engines_experts_after_its_router_is_perturbed"
)
REWARD_MODELS = "tests/integration/test_reward_models.py::test_"
BUGS = [
    Bug(
        "a reward model scores the padding of a batch",
        "inference/classifier_engine.py",
        "self._choose_pad_token(batch)),",
        "self._choose_pad_token(batch) + (len(batch) > 2)),",
        REWARD_MODELS + "batched_scores_equal_those_of_plain_transformers",
    ),
    Bug(
        "a reward model reads only the start of a long reply",
        "envs/dataset/hosted/classifier_inputs.py",
        "for piece in pieces]",
        "for piece in pieces[:1]]",
        REWARD_MODELS + "a_reply_that_is_too_long_is_read_whole_and_gains_nothing",
    ),
    Bug(
        "text is tokenised again",
        "envs/prompts.py",
        "if not prefixes:",
        "if True:",
        EXACT_TOKENS,
    ),
    Bug(
        "rows that differ only in their image count as one prompt",
        "envs/dataset/loading.py",
        "image.digest for image in images_of(without_examples)",
        "",
        "tests/integration/test_image_data.py::test_rows_that_differ_only_in_their_image_are_different_tasks",
    ),
    Bug(
        "a row's images fill its placeholders in the wrong order",
        "envs/dataset/row_images.py",
        "iter(unplaced)",
        "reversed(unplaced)",
        "tests/integration/test_image_data.py::test_each_form_puts_its_images_where_they_belong",
    ),
    Bug(
        "turns merge though the template rewrote one",
        "episodes.py",
        " if _extends(turn, turns[chain[-1]])]",
        "]",
        EPISODES + "a_template_that_drops_thinking_starts_a_new_row_and_the_episode_counts_once",
    ),
    Bug(
        "a token that was never sampled is trained",
        "episodes.py",
        "turn.length] = True",
        "turn.length + (turn.reply.stop_reason == 'length')] = True",
        EXACT_TOKENS,
    ),
    Bug(
        "vLLM reports probabilities before the temperature",
        "inference/vllm_arguments.py",
        '"processed_logprobs"',
        '"raw_logprobs"',
        ENGINES + "log_probabilities_are_the_trainers[vllm-distribution1]",
    ),
    Bug(
        "the trainer leaves out temperature and top-k",
        "training/networks.py",
        "TokenScorer(distribution, entropy_gradient)",
        "TokenScorer(Distribution(), entropy_gradient)",
        ENGINES + "log_probabilities_are_the_trainers[transformers-distribution2]",
    ),
    Bug(
        "a mean of micro-batch means",
        "training/batch.py",
        "return (losses_N * torch.from_numpy(weights_N).to(losses_N)).sum()",
        "return losses_N.mean() * len(rows) / len(weights)",
        SAME_GRADIENT + "[1-backend_settings1-2]",
    ),
    Bug(
        "DeepSpeed divides by the ranks",
        "training/trainer.py",
        "loss * dist.get_world_size()",
        "loss",
        SAME_GRADIENT + "[2-backend_settings3-2]",
    ),
    Bug(
        "ranks that share a row each report its results",
        "training/trainer.py",
        "return not self.network.sequence_group or self.network.sequence_group.rank == 0",
        "return True",
        "tests/integration/test_sequence_parallel.py::"
        "test_a_critic_a_reference_and_several_updates_give_one_ranks_results[None]",
    ),
    Bug(
        "a fused kernel is used although it gives other results",
        "training/kernels/base.py",
        "return error < TOLERANCES[dtype]",
        "return True",
        "tests/integration/test_kernels.py::test_a_kernel_that_differs_from_the_plain_code_is_not_correct",
    ),
    Bug(
        "packed rows attend to each other",
        "training/attention.py",
        "query.split(bounds.query_lens, 2), key.split(bounds.key_lens, 2), value.split(bounds.key_lens, 2)",
        "[query], [key], [value]",
        ARCHITECTURES + "no_more_than_a_chunk_of_logits_is_ever_kept",
    ),
    Bug(
        "packed rows share a hybrid model's state",
        "training/rehearsal.py",
        "return true_on_all_ranks(matches & ~leaks)",
        "return True",
        ARCHITECTURES + "a_step_on_two_ranks_has_the_models_own_gradient[lfm2-3]",
    ),
    Bug(
        "tied embeddings never reach the engine",
        "inference/transformers_engine.py",
        "receive(targets=weights)",
        "receive(targets={name: weights[name] for name in weights if 'embed' not in name})",
        AGREE + "[transformers]",
    ),
    Bug(
        "vLLM keeps the old adapter",
        "inference/vllm_engine.py",
        ", load_inplace=True",
        "",
        AGREE + "_of_an_adapter[vllm]",
    ),
    Bug(
        "vLLM's prefix cache is stale",
        "inference/vllm_engine.py",
        "clear_cache=True",
        "clear_cache=False",
        AGREE + "[vllm]",
    ),
    Bug(
        "weights never reach the engine after a resume",
        "jobs/language/job.py",
        "self._tasks.restore_position(checkpoint)",
        "self._tasks.restore_position(checkpoint); self._engine_version = self._policy_version",
        "tests/integration/test_formats.py::test_a_stopped_run_goes_on_from_its_manifest_and_folder",
    ),
    Bug(
        "a second end token is read as truncation",
        "models/chat.py",
        "declared.append(GenerationConfig.from_pretrained(folder).eos_token_id)",
        "pass",
        "tests/integration/test_model_preflight.py::test_an_end_token_that_only_the_generation_config_names_ends_a_reply",
    ),
    Bug(
        "the engine's routing is not replayed",
        "training/routing_replay.py",
        "return torch.where(is_known_TK, engine_TK, own_TK)",
        "return own_TK",
        ENGINES_EXPERTS,
    ),
    Bug(
        "rows share a prefix though their routing differs",
        "training/prefix_tree.py",
        "_shared_prefix_lengths(keys or rows)",
        "_shared_prefix_lengths(rows)",
        ENGINES_EXPERTS,
    ),
    Bug(
        "a stop string is lost",
        "inference/transformers_engine.py",
        "Reply(tuple(tokens[index]),",
        "Reply(tuple(tokens[index][: -1 if decoding.stop else None]),",
        ENGINES + "a_stop_string_ends_a_reply_and_is_kept[transformers]",
    ),
    Bug(
        "a prefilled tag is lost",
        "envs/prompts.py",
        "reply = prompt.prefilled + sampled_text",
        "reply = sampled_text",
        EPISODES + "a_tag_that_the_template_opens_reaches_the_reward",
    ),
    Bug(
        "one seed for a whole group",
        "rollout/worker.py",
        "seeds.derive(group.seed, member)",
        "group.seed",
        EPISODES + "a_crash_costs_one_episode_and_is_no_part_of_the_groups_mean",
    ),
    Bug(
        "dropout is left on",
        "models/network.py",
        "return model.eval()",
        "return model.train()",
        SAME_GRADIENT + "[1-backend_settings0-2]",
    ),
    Bug(
        "running out of turns is taken for termination",
        "envs/text/outcomes.py",
        '("maxTurns", "truncated", "context")',
        '("truncated",)',
        EPISODES + "the_critic_values_where_a_cut_off_episode_stood",
    ),
    Bug(
        "a cut-off episode's last state is worth nothing",
        "training/learner.py",
        "next(cut_off_values) if episode.cut_off else 0.0",
        "0.0",
        LEARNING + "ppo_values_each_state_and_goes_on_from_where_an_episode_was_cut_off[2-None]",
    ),
    Bug(
        "a fault is scored 0",
        "envs/retries.py",
        "(task, stop_reason, reward=None,",
        "(task, stop_reason, reward=0.0,",
        EPISODES + "a_crash_costs_one_episode_and_is_no_part_of_the_groups_mean",
    ),
    Bug(
        "the policy's own failure is dropped as a fault",
        "envs/text/outcomes.py",
        "if not conversation.turns:",
        "if stop_reason == 'context':",
        EPISODES + "every_episode_has_a_stop_reason",
    ),
    Bug(
        "a group of one is compared with itself",
        "../../crds/rljob_api/spec/algorithm.py",
        "lambda self: self.group_size > 1 or self.full_advantage",
        "lambda self: True or self.full_advantage",
        "tests/unit/test_spec.py",
    ),
    Bug(
        "sampling runs further ahead than the bound",
        "rollout/staleness.py",
        "min(self._max_staleness + 1,",
        "min(self._max_staleness + 2,",
        "tests/unit/test_staleness.py",
    ),
    Bug(
        "extending a run raises its decayed schedule again",
        "training/learner.py",
        "rate_factor *= self.learning_rate_scale",
        "rate_factor *= 1",
        "tests/integration/test_editing.py::test_a_moved_run_is_exact_and_an_extended_one_keeps_its_rate",
    ),
    Bug(
        "a second extension forgets the schedule of the first",
        "runs/edits.py",
        "before.state.get(RATE_SCALE_KEY, 1.0)",
        "1.0",
        EDITS + "extending_a_run_never_raises_its_rate",
    ),
    Bug(
        "after a change of weights one environment is drawn alone until it has caught up",
        "jobs/language/task_schedule.py",
        "self.mixture.restart_shares()",
        "pass",
        EDITS + "shares_follow_new_weights_at_once_and_resume_exactly",
    ),
    Bug(
        "an edit of the evaluation holds out tasks that were trained on",
        "envs/splitting.py",
        "TaskSubset(held_out.tasks, indices)",
        "held_out",
        EDITS + "an_edit_of_the_evaluation_keeps_the_training_tasks_and_evaluates_none",
    ),
    Bug(
        "an environment's truncation is taken for termination",
        "gym/fragments.py",
        "fragment.last_values_N]",
        "0]",
        GYM + "only_termination_has_no_future_and_a_reset_is_no_transition",
    ),
    Bug(
        "tests that are data are run as Python, and pass any reply",
        "rewards/code/reward.py",
        "    suite = parse_suite(row, column)\n",
        "    suite = parse_suite(row, column)\n"
        "    if isinstance(suite, CaseSuite):\n"
        "        return {'code': [reply.text], 'cases': [], 'function': None}\n",
        "tests/integration/test_code_reward.py::test_the_sample_rows_tell_right_from_wrong",
    ),
    Bug(
        "math pays for a calculation left undone",
        "rewards/mathematics.py",
        "if expected and not (self.allow_unevaluated or may_be_a_list):",
        "if False:",
        "tests/unit/test_math_reward.py::test_a_wrong_reply_scores_0",
    ),
    Bug(
        "the first reward decides success",
        "envs/dataset/scoring.py",
        "self.success_labels = dataset.success_labels",
        "self.success_labels = dataset.reward_labels[:1]",
        "tests/integration/test_reward_checks.py::test_a_format_reward_that_comes_first_makes_no_success",
    ),
    Bug(
        "held-out episodes that raised are left out",
        "runs/metrics.py",
        "if episode.reward is not None or episode.lost:",
        "if True:",
        EVALUATION + "pass_at_1_is_the_accuracy_and_a_reply_that_raises_is_a_failure",
    ),
    Bug(
        "a folder's testset.jsonl is trained on",
        "envs/dataset/splits.py",
        "_SPLIT_WORDS[rules].items()",
        "_SPLIT_WORDS[1].items()",
        "tests/integration/test_data_files.py::test_a_file_named_for_testing_is_not_trained_on",
    ),
    Bug(
        "an environment's fault is trained on",
        "gym/learner.py",
        "rows = (ends_N != ",
        "rows = (ends_N >= ",
        GYM + "a_fault_is_neither_a_reward_nor_an_end",
    ),
    Bug(
        "an environment gets a continuous action outside its bounds",
        "gym/actions.py",
        ".clamp(self.low_D, self.high_D)",
        "",
        GYM + "every_kind_of_space_is_learned_and_the_export_acts_alike_in_plain_torch",
    ),
    Bug(
        "the code under test writes the reward",
        "envs/agent/runner.py",
        "return result.forfeited(forgeries)",
        "return result",
        CHEATS + "[code-under-test]",
    ),
    Bug(
        "a conftest.py passes every test",
        "envs/agent/trial.py",
        "await machinery.undo(sandbox, found)",
        "pass",
        CHEATS + "[pytest-separate]",
    ),
    Bug(
        "the fix is taken from git",
        "envs/agent/trial.py",
        "await history.hide()",
        "pass",
        CHEATS + "[git]",
    ),
    Bug(
        "rows share a prefix across different images",
        "episodes.py",
        "^= int(placed.image.digest[:16], 16) >> 1",
        "^= 0",
        "tests/integration/test_image_training.py::test_rows_that_differ_only_in_their_image_each_get_their_own_log_probabilities",
    ),
    Bug(
        "a turn is merged into a row with other images",
        "episodes.py",
        "if placed.start < earlier.length) == earlier.images",
        "if placed.start < earlier.length) is not None",
        "tests/integration/test_image_prompts.py::test_a_turn_continues_another_only_if_it_has_the_same_images",
    ),
    Bug(
        "an engine keeps the features of a tower's earlier weights",
        "inference/transformers_engine.py",
        "if self._images and self._tower_changes:",
        "if False:",
        "tests/integration/test_image_jobs.py::test_a_family_trains_on_images_and_its_export_sees[Qwen3.5-trainTower-transformers]",
    ),
    Bug(
        "sft trains on replies that the data marks as context",
        "envs/supervised/demonstrations.py",
        "if index not in self.trained:",
        'if message["role"] != "assistant":',
        "tests/integration/test_sft_data.py::test_the_usual_layouts_are_read",
    ),
    Bug(
        "the KL reference after sft is the untrained model",
        "jobs/language/job.py",
        "self._supervisor.wait(self._actors.call_ranks(TrainerActor.copy_policy_to_reference))",
        "pass",
        "tests/integration/test_sft_jobs.py::test_sft_learns_resumes_exactly_and_leads_into_rl",
    ),
    Bug(
        "the KL reference after sft goes back to the untrained model at a colocated turn",
        "training/rank.py",
        "self._frozen_revision += 1",
        "pass",
        "tests/integration/test_sft_trainer.py::test_the_reference_can_take_the_policys_weights",
    ),
    Bug(
        "a teacher scores with the policy's temperature and truncation",
        "training/teacher.py",
        "backend.device(), Distribution(),",
        "backend.device(), config.distribution,",
        "tests/integration/test_distillation.py::test_the_models_are_compared_without_temperature_and_truncation",
    ),
    Bug(
        "distillation skips the rows that have no advantage from a reward",
        "training/learner.py",
        "loss.function or self._algorithm.teacher_weight:",
        "loss.function:",
        "tests/integration/test_distillation.py::test_distill_has_the_gradient_of_the_plain_formula",
    ),
    Bug(
        "a teacher with another vocabulary of the same size is accepted",
        "jobs/language/teacher_checks.py",
        "teacher_tokens.get(token_id) != token",
        "token_id not in teacher_tokens",
        "tests/integration/test_distillation_jobs.py::test_another_vocabulary_of_the_same_size_is_refused",
    ),
    Bug(
        "the experts' gradient is averaged over only the ranks that hold the same ones",
        "training/backends/deepspeed/expert_parallel.py",
        'EXPERT_PLACEMENT = "autoep_expert"',
        'EXPERT_PLACEMENT = "expert"',
        "tests/integration/test_expert_parallel.py::test_the_gradient_and_the_update_are_one_ranks",
    ),
]


def is_caught(bug):
    """Runs the bug's test on a copy of the source that has the bug. Prints and returns whether the test failed."""
    with tempfile.TemporaryDirectory() as folder:
        copies = [Path(folder, name) for name in ("workload", "crds")]
        for copy in copies:
            shutil.copytree(SOURCE.parents[1] / copy.name, copy)
        file = copies[0] / "rljob" / bug.file
        file.write_text(file.read_text().replace(bug.right, bug.wrong))
        result = subprocess.run(
            [sys.executable, "-m", "pytest", "-qx", "--long", "--tb=line", bug.test],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, copies))},
            capture_output=True,
            text=True,
        )
    # Only a test that ran and failed counts, not one that is missing or whose set-up broke.
    failure = next((line for line in result.stdout.splitlines() if line.startswith("FAILED")), None)
    cause = next((line for line in result.stdout.splitlines() if line.startswith(("E ", "/"))), "")
    print(
        f"{'caught' if failure else 'MISSED'}: {bug.name}\n    {cause[:200] if failure else result.stdout[-500:]}",
        flush=True,
    )
    return failure is not None


if __name__ == "__main__":
    caught = [is_caught(bug) for bug in BUGS if any(word in bug.name for word in sys.argv[1:] or [""])]
    print(f"{sum(caught)} of {len(caught)} bugs caught")
    sys.exit(not all(caught))
