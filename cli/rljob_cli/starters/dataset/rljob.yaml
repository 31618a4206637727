# Every field is in docs/reference.md, and in: kubectl explain rljob.spec
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: NAME
spec:
  steps: 30
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct  # Small enough for a CPU. Any causal model's hub id or path will do.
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
    groupSize: 4  # Episodes of one task, which are compared with each other.
    groupsPerStep: 8
    learningRate: 2.0e-5  # For a model of billions of parameters, leave this out.
    schedule: {name: linear}
  sampling: {maxNewTokens: 6}
  evaluation: {every: 10, episodes: 64}
  # trainer: {gpus: 1}
  # inference: {gpus: 1}  # Without this, the engine takes turns on the trainer's GPU.
