"""TRL's GRPOTrainer with our recipe, and with what its manual offers for speed."""

import json
import sys
import tempfile
import time

import datasets
import torch
import transformers
import trl

from benchmarks.code.parts import wobble
from rljob import machine, rewards


def correct(completions, answer, **_):
    return [rewards.math(each[0]["content"], {"answer": own}) for each, own in zip(completions, answer, strict=True)]


def apart(completions, **_):
    return [wobble(each[0]["content"]) for each in completions]


class Watch(transformers.TrainerCallback):
    def __init__(self, spec, tasks, tokenizer):
        self._spec, self._tasks, self._tokenizer = spec, tasks, tokenizer
        self.seconds, self.curve = [], []

    def on_step_begin(self, *_, **__):
        self._began = time.monotonic()

    def on_step_end(self, _, state, __, model, **___):
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        self.seconds.append(round(time.monotonic() - self._began, 3))
        if (every := self._spec["evaluation"].get("every")) and state.global_step % every == 0:
            self.curve.append([state.global_step, self._evaluate(model)])

    def _evaluate(self, model):
        prompts, answers = ([task[column] for task in self._tasks] for column in ("prompt", "answer"))
        inputs = self._tokenizer.apply_chat_template(
            prompts, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
        ).to(model.device)
        most = self._spec["sampling"]["maxNewTokens"]
        output = model.generate(**inputs, max_new_tokens=most, do_sample=False, use_cache=True)
        texts = self._tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return sum(correct([[{"content": text}] for text in texts], answers)) / len(texts)


def main(given, folder):
    spec, gpu = given["spec"], given["gpu"]
    algorithm, weights = spec["algorithm"], [each["weight"] for each in spec["environments"][0]["dataset"]["rewards"]]
    rows = algorithm["groupSize"] * algorithm["groupsPerStep"]
    in_a_pass = min(rows, 64 if gpu else 32)
    machine.use_interface_of("127.0.0.1")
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
        bf16=machine.describe(gpu).quick_bf16,
        use_cpu=not gpu,
        use_vllm=gpu,
        vllm_max_model_length=spec["model"]["maxLength"],
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(given["model"], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given["model"], padding_side="left")
    watch, tasks = Watch(spec, given["heldOut"], tokenizer), datasets.Dataset.from_list(given["train"])
    functions = [correct, apart][: len(weights)]
    trl.GRPOTrainer(model, functions, settings, tasks, processing_class=tokenizer, callbacks=[watch]).train()
    return {"seconds": watch.seconds, "curve": watch.curve}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(main(json.load(sys.stdin), scratch)))
