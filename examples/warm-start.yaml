# Teaches a 135M model a task's format by supervised fine-tuning. It needs no GPU, no engine and no files.
# after-warm-start.yaml goes on from it with RL.
#
#   rljob run examples/warm-start.yaml --output runs/warm-start     on this machine
#   kubectl apply -f examples/warm-start.yaml                       on a cluster
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: warm-start
spec:
  steps: 8
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    maxLength: 128
  environments:
    - name: answers
      dataset:
        path: builtin://larger      # a prompt and its answer in each row
  algorithm:
    name: sft
    groupsPerStep: 8
    learningRate: 2e-5
  evaluation: {episodes: 64}
