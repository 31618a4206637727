"""Times TRL's GRPOTrainer with RLJob's algorithm settings, and with the speed-ups that TRL's manual recommends."""

import json
import sys
import tempfile
import time

import datasets
import torch
import transformers

from benchmarks.code.parts import wobble
from benchmarks.peers.with_vllm import prepare_process
from rljob import rewards


def math_reward(completions, answer, **_):
    """RLJob's math reward, with TRL's signature."""
    pairs = zip(completions, answer, strict=True)
    return [rewards.math(completion[0]["content"], {"answer": expected}) for completion, expected in pairs]


def wobble_reward(completions, **_):
    """The `wobble` reward, with TRL's signature."""
    return [wobble(completion[0]["content"]) for completion in completions]


class StepTimer(transformers.TrainerCallback):
    """Times each step, evaluates as often as the spec says, and stops training once the goal is reached."""

    def __init__(self, settings, trainer):
        self._settings = settings
        self._trainer = trainer
        self.seconds = []
        self.curve = []

    def on_step_begin(self, *_, **__):
        self._step_start = time.monotonic()

    def on_step_end(self, _, state, control, **__):
        if self._settings["gpu"]:
            torch.cuda.synchronize()
        self.seconds.append(round(time.monotonic() - self._step_start, 3))
        every = self._settings["spec"]["evaluation"].get("every")
        if every and state.global_step % every == 0:
            reward = self._evaluate()
            self.curve.append([state.global_step, reward])
            if reward >= self._settings["goal"]:
                control.should_training_stop = True

    def _evaluate(self):
        from vllm import SamplingParams

        prompts, answers = ([task[column] for task in self._settings["heldOut"]] for column in ("prompt", "answer"))
        engine = self._trainer.vllm_generation
        engine.sync_weights()
        greedy = SamplingParams(temperature=0, max_tokens=self._settings["spec"]["sampling"]["maxNewTokens"])
        replies = [[{"content": output.outputs[0].text}] for output in engine.llm.chat(prompts, greedy, use_tqdm=False)]
        return sum(math_reward(replies, answers)) / len(replies)


def main(settings, folder):
    spec = settings["spec"]
    gpu = settings["gpu"]
    algorithm = spec["algorithm"]
    weights = [reward["weight"] for reward in spec["environments"][0]["dataset"]["rewards"]]
    rows = algorithm["groupSize"] * algorithm["groupsPerStep"]
    rows_per_pass = min(rows, 64 if gpu else 32)
    engine = prepare_process(settings["model"], spec["model"]["maxLength"], gpu)
    import trl

    config = trl.GRPOConfig(
        folder,
        seed=spec["seed"],
        max_steps=spec["steps"],
        num_generations=algorithm["groupSize"],
        per_device_train_batch_size=rows_per_pass,
        gradient_accumulation_steps=rows // rows_per_pass,
        shuffle_dataset=False,
        max_completion_length=spec["sampling"]["maxNewTokens"],
        learning_rate=algorithm["learningRate"],
        lr_scheduler_type=algorithm["schedule"]["name"],
        reward_weights=weights,
        loss_type="dapo",
        scale_rewards="none",
        epsilon_high=0.28,
        beta=0,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        bf16=engine.bf16,
        use_cpu=not gpu,
        use_vllm=True,
        vllm_importance_sampling_correction=False,  # It would cost TRL another forward pass.
        vllm_max_model_length=spec["model"]["maxLength"],
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(settings["model"], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"], padding_side="left")
    functions = [math_reward, wobble_reward][: len(weights)]
    tasks = datasets.Dataset.from_list(settings["train"])
    trainer = trl.GRPOTrainer(model, functions, config, tasks, processing_class=tokenizer)
    timer = StepTimer(settings, trainer)
    trainer.add_callback(timer)
    trainer.train()
    return {"seconds": timer.seconds, "curve": timer.curve}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(main(json.load(sys.stdin), scratch)))
