# Goes on with RL from the checkpoint of sft.yaml, which is also the reference for the KL term, and exports the model.
#
#   On this machine:
#     rljob run examples/sft-then-rl.yaml --set "spec.from={path: $PWD/runs/warm-start}"
#   On a cluster:
#     kubectl wait rljob/warm-start --for=condition=Complete --timeout=30m
#     kubectl apply -f examples/sft-then-rl.yaml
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
