# Goes on with RL from the checkpoint of warm-start.yaml, and exports the model. That checkpoint is also the reference
# for the KL term.
#
#   On this machine:
#     rljob run examples/after-warm-start.yaml --set "spec.from={path: $PWD/runs/warm-start}"
#   On a cluster:
#     kubectl wait rljob/warm-start --for=condition=Complete --timeout=30m
#     kubectl apply -f examples/after-warm-start.yaml
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: after-warm-start
spec:
  from: {job: warm-start}
  steps: 10
  environments:
    - name: larger
      dataset:
        path: builtin://larger
        rewards:
          - name: math
  algorithm:
    name: grpo
    groupSize: 4
    groupsPerStep: 8
    learningRate: 1e-5
    loss: {kl: 0.01}
  sampling: {maxNewTokens: 6}
  evaluation: {episodes: 64}
