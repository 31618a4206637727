"""TRL's GRPOTrainer with our recipe, and with what its manual offers for speed."""

import json
import sys
import tempfile
import time

import datasets
import torch
import transformers

from benchmarks.code.parts import wobble
from benchmarks.peers.with_vllm import settle
from rljob import rewards


def correct(completions, answer, **_):
    return [rewards.math(each[0]["content"], {"answer": own}) for each, own in zip(completions, answer, strict=True)]


def apart(completions, **_):
    return [wobble(each[0]["content"]) for each in completions]


class Watch(transformers.TrainerCallback):
    def __init__(self, given, trainer):
        self._given, self._trainer = given, trainer
        self.seconds, self.curve = [], []

    def on_step_begin(self, *_, **__):
        self._began = time.monotonic()

    def on_step_end(self, _, state, control, **__):
        if self._given["gpu"]:
            torch.cuda.synchronize()
        self.seconds.append(round(time.monotonic() - self._began, 3))
        if (every := self._given["spec"]["evaluation"].get("every")) and state.global_step % every == 0:
            self.curve.append([state.global_step, reward := self._evaluate()])
            control.should_training_stop |= reward >= self._given["goal"]

    def _evaluate(self):
        from vllm import SamplingParams

        prompts, answers = ([task[column] for task in self._given["heldOut"]] for column in ("prompt", "answer"))
        (engine := self._trainer.vllm_generation).sync_weights()
        greedy = SamplingParams(temperature=0, max_tokens=self._given["spec"]["sampling"]["maxNewTokens"])
        replies = [[{"content": each.outputs[0].text}] for each in engine.llm.chat(prompts, greedy, use_tqdm=False)]
        return sum(correct(replies, answers)) / len(replies)


def main(given, folder):
    spec, gpu = given["spec"], given["gpu"]
    algorithm, weights = spec["algorithm"], [each["weight"] for each in spec["environments"][0]["dataset"]["rewards"]]
    rows = algorithm["groupSize"] * algorithm["groupsPerStep"]
    in_a_pass = min(rows, 64 if gpu else 32)
    engine = settle(given["model"], spec["model"]["maxLength"], gpu)
    import trl

    settings = trl.GRPOConfig(
        folder,
        seed=spec["seed"],
        max_steps=spec["steps"],
        num_generations=algorithm["groupSize"],
        per_device_train_batch_size=in_a_pass,
        gradient_accumulation_steps=rows // in_a_pass,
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
    model = transformers.AutoModelForCausalLM.from_pretrained(given["model"], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given["model"], padding_side="left")
    functions, tasks = [correct, apart][: len(weights)], datasets.Dataset.from_list(given["train"])
    trainer = trl.GRPOTrainer(model, functions, settings, tasks, processing_class=tokenizer)
    trainer.add_callback(watch := Watch(given, trainer))
    trainer.train()
    return {"seconds": watch.seconds, "curve": watch.curve}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(main(json.load(sys.stdin), scratch)))
