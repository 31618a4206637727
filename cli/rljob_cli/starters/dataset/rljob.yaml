# Every field is described in docs/reference.md, and by: kubectl explain rljob.spec
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: NAME
spec:
  steps: 30
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct  # Fits a CPU. Any causal language model's hub id or path works.
    maxLength: 128
  environments:
    - name: larger
      dataset:
        path: tasks.csv  # Or JSON lines, Parquet, or hf://datasets/OWNER/NAME.
        systemPrompt: Answer with only a number.
        examples:
          - {prompt: "Which is larger, 23 or 71?", reply: "71"}
        rewards:
          - name: math  # Compares the reply with the row's answer.
          - {function: "rewards:only_a_number", weight: 0.1}
  code: {path: code}
  algorithm:
    name: grpo
    groupSize: 4  # Episodes sampled for each task. Their rewards are compared with each other.
    groupsPerStep: 8
    learningRate: 2.0e-5  # For a model with billions of parameters, remove this to use the default.
    schedule: {name: linear}
  sampling: {maxNewTokens: 6}
  evaluation: {every: 10, episodes: 64}
  # trainer: {gpus: 1}
  # inference: {gpus: 1}  # Without this, the inference engine shares the trainer's GPU.
