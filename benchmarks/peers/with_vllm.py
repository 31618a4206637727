"""vLLM's own class for batches, with the settings of our engine."""

import json
import sys
import time

from rljob import machine
from rljob.inference import vllm_arguments
from rljob.inference.engine import EngineConfig
from rljob.models.files import ModelFiles


def settle(model, max_length, gpu):
    """Gives this process what our engines' have."""
    found = machine.describe(gpu)
    config = EngineConfig(ModelFiles(model), max_length, found.native_bf16, machine.thread_counts([found])[0], int(gpu))
    machine.use_interface_of("127.0.0.1")
    vllm_arguments.prepare_process(config)
    return config


def main(given):
    config = settle(given["model"], given["maxLength"], given["gpu"])
    from vllm import LLM, SamplingParams

    arguments = vllm_arguments.build(config)
    del arguments["worker_extension_cls"], arguments["weight_transfer_config"]
    llm = LLM(**arguments)

    def tokens(requests):
        parameters = [
            SamplingParams(
                temperature=each["decoding"]["distribution"]["temperature"],
                seed=each["seed"],
                max_tokens=each["decoding"]["max_new_tokens"],
                stop_token_ids=each["decoding"]["end_tokens"],
                detokenize=False,
                logprobs=0,
            )
            for each in requests
        ]
        outputs = llm.generate([{"prompt_token_ids": each["prompt"]} for each in requests], parameters, use_tqdm=False)
        return sum(len(each.outputs[0].token_ids) for each in outputs)

    first, *rest = given["steps"]
    tokens(first)
    started = time.monotonic()
    return {"rate": sum(map(tokens, rest)) / (time.monotonic() - started)}


if __name__ == "__main__":
    print(json.dumps(main(json.load(sys.stdin))))
