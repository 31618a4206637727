# Trains on GSM8K from the Hugging Face Hub, with the built-in math reward and a custom reward, on two GPUs.
# The job uses a local code folder, so start it on a cluster with: rljob submit examples/gsm8k.yaml
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: gsm8k
spec:
  steps: 200
  model:
    name: Qwen/Qwen2.5-1.5B-Instruct
    maxLength: 1024
  environments:
    - name: gsm8k
      dataset:
        path: hf://datasets/openai/gsm8k
        subset: main
        systemPrompt: Reason step by step, and put your final answer in \boxed{}.
        rewards:
          - name: math
          - {function: "style:boxed", weight: 0.1}
  code: {path: code}
  algorithm: {groupSize: 8, groupsPerStep: 32}
  sampling: {maxNewTokens: 512}
  evaluation: {every: 20, episodes: 256}
  trainer: {gpus: 1}
  inference: {gpus: 1}
