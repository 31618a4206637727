# GRPO on Sokoban with a model that sees the room as a picture, on one GPU. FrozenLake is only evaluated.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: sokoban-pictures
spec:
  steps: 200
  model:
    name: Qwen/Qwen3-VL-2B-Instruct
    maxLength: 4096
    lora: {rank: 32}
  environments:
    - name: sokoban
      text: {id: sokoban, maxTurns: 10, config: {pictures: true}}
    - name: frozenlake
      weight: 0
      text: {id: frozenlake, maxTurns: 10, config: {pictures: true}}
  algorithm: {groupSize: 16, groupsPerStep: 8}
  sampling: {maxNewTokens: 64}
  evaluation: {every: 20, samples: 4, metric: sokoban/pass@1}
  trainer: {gpus: 1}
