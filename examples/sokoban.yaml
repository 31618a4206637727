# Two built-in games in one job, on one GPU. FrozenLake is only evaluated, to see what carries over.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: sokoban
spec:
  steps: 200
  model:
    name: Qwen/Qwen2.5-0.5B-Instruct
    maxLength: 2048
  environments:
    - name: sokoban
      text: {id: sokoban, maxTurns: 10}
    - name: frozenlake
      weight: 0
      text: {id: frozenlake, maxTurns: 10}
  algorithm: {groupSize: 16, groupsPerStep: 8}
  sampling: {maxNewTokens: 64}
  evaluation: {every: 20, samples: 4, metric: sokoban/pass@1}
  trainer: {gpus: 1}
