"""Times vLLM's offline `LLM` class, with the settings of RLJob's engine."""

import json
import sys
import time

from rljob import machine
from rljob.inference import vllm_arguments
from rljob.inference.engine import EngineConfig
from rljob.models.files import ModelFiles


def prepare_process(model, max_length, gpu):
    """Sets this process up as RLJob sets up an engine's, and returns the `EngineConfig`."""
    host = machine.describe(gpu)
    config = EngineConfig(ModelFiles(model), max_length, host.native_bf16, machine.thread_counts([host])[0], int(gpu))
    machine.use_interface_of("127.0.0.1")
    vllm_arguments.prepare_process(config)
    return config


def main(settings):
    config = prepare_process(settings["model"], settings["maxLength"], settings["gpu"])
    from vllm import LLM, SamplingParams

    arguments = vllm_arguments.build(config)
    del arguments["worker_extension_cls"], arguments["weight_transfer_config"]
    llm = LLM(**arguments)

    def generate(requests):
        parameters = [
            SamplingParams(
                temperature=request["decoding"]["distribution"]["temperature"],
                seed=request["seed"],
                max_tokens=request["decoding"]["max_new_tokens"],
                stop_token_ids=request["decoding"]["end_tokens"],
                detokenize=False,
                logprobs=0,
            )
            for request in requests
        ]
        prompts = [{"prompt_token_ids": request["prompt"]["tokens"]} for request in requests]
        outputs = llm.generate(prompts, parameters, use_tqdm=False)
        return sum(len(output.outputs[0].token_ids) for output in outputs)

    first, *rest = settings["steps"]
    generate(first)
    started = time.monotonic()
    return {"rate": sum(map(generate, rest)) / (time.monotonic() - started)}


if __name__ == "__main__":
    print(json.dumps(main(json.load(sys.stdin))))
