"""Times TRL's SFTTrainer on the assistant's tokens, with the settings that are fastest for it."""

import json
import sys
import tempfile
import time

import datasets
import torch
import transformers
import trl

from rljob import machine


class StepTimer(transformers.TrainerCallback):
    """Times each optimizer step. TRL has tokenised all rows before the first one."""

    def __init__(self, gpu):
        self._gpu = gpu
        self.seconds = []

    def on_step_begin(self, *_, **__):
        self._step_start = time.monotonic()

    def on_step_end(self, *_, **__):
        if self._gpu:
            torch.cuda.synchronize()
        self.seconds.append(round(time.monotonic() - self._step_start, 3))


def main(settings, folder):
    spec = settings["spec"]
    gpu = settings["gpu"]
    host = machine.describe(gpu)
    torch.set_num_threads(machine.thread_counts([host])[0])
    rows = spec["algorithm"]["groupsPerStep"]
    rows_per_pass = min(rows, 16) if gpu else 1  # One row already fills a CPU, and needs no padding.
    config = trl.SFTConfig(
        folder,
        max_steps=spec["steps"],
        per_device_train_batch_size=rows_per_pass,
        gradient_accumulation_steps=rows // rows_per_pass,
        train_sampling_strategy="sequential",
        assistant_only_loss=True,
        max_length=spec["model"]["maxLength"],
        learning_rate=spec["algorithm"]["learningRate"],
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        bf16=host.native_bf16,
        use_cpu=not gpu,
        report_to="none",
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(settings["model"], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"])
    timer = StepTimer(gpu)
    conversations = datasets.Dataset.from_list(settings["train"])
    trainer = trl.SFTTrainer(model, config, train_dataset=conversations, processing_class=tokenizer, callbacks=[timer])
    trainer.train()
    losses = [round(line["loss"], 3) for line in trainer.state.log_history if "loss" in line]
    return {"seconds": timer.seconds, "losses": losses}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(main(json.load(sys.stdin), scratch)))
