# Teaches a 135M model to tell which of two numbers is larger. It needs no GPU and no files.
#
#   rljob run examples/quickstart.yaml            on this machine
#   kubectl apply -f examples/quickstart.yaml     on a cluster
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: quickstart
spec:
  steps: 30
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    maxLength: 128
  environments:
    - name: larger
      dataset:
        path: builtin://larger
        systemPrompt: Answer with only a number.
        examples:
          - {prompt: "Which is larger, 23 or 71?", reply: "71"}
        rewards:
          - name: math
  algorithm:
    name: grpo
    groupSize: 4
    groupsPerStep: 8
    learningRate: 2e-5
    schedule: {name: linear}
  sampling: {maxNewTokens: 6}
  evaluation: {every: 10, episodes: 128}
  trainer: {replicas: 2}
