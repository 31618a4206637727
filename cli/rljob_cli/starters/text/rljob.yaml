# Every field is described in docs/reference.md, and by: kubectl explain rljob.spec
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: NAME
spec:
  steps: 20
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct  # Fits a CPU. Any causal language model's hub id or path works.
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
    groupSize: 4  # Episodes sampled for each task. Their rewards are compared with each other.
    groupsPerStep: 8
    learningRate: 2.0e-5  # For a model with billions of parameters, remove this to use the default.
  sampling: {maxNewTokens: 6}
  evaluation: {every: 10, episodes: 32}
  # trainer: {gpus: 1}
  # inference: {gpus: 1}  # Without this, the inference engine shares the trainer's GPU.
