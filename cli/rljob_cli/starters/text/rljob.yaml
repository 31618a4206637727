# Every field is in docs/reference.md, and in: kubectl explain rljob.spec
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: NAME
spec:
  steps: 20
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct  # Small enough for a CPU. Any causal model's hub id or path will do.
    maxLength: 256
  environments:
    - name: sorting
      text:
        class: sorting:Sorting
        config: {rounds: 3}
        maxTurns: 3
  code: {path: code}
  algorithm:
    name: grpo
    groupSize: 4  # Episodes of one task, which are compared with each other.
    groupsPerStep: 8
    learningRate: 2.0e-5  # For a model of billions of parameters, leave this out.
  sampling: {maxNewTokens: 6}
  evaluation: {every: 10, episodes: 32}
  # trainer: {gpus: 1}
  # inference: {gpus: 1}  # Without this, the engine takes turns on the trainer's GPU.
