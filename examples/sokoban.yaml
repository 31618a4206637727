# PPO with LoRA on a built-in game, on one GPU. FrozenLake is only evaluated, to measure transfer.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: sokoban
spec:
  steps: 200
  model:
    name: Qwen/Qwen2.5-0.5B-Instruct
    maxLength: 2048
    lora: {rank: 32}
  environments:
    - name: sokoban
      text: {id: sokoban, maxTurns: 10}
    - name: frozenlake
      weight: 0
      text: {id: frozenlake, maxTurns: 10}
  algorithm:
    name: ppo
    groupSize: 16
    groupsPerStep: 8
    advantage: {biLevel: true, keepShare: 0.25}
  sampling: {maxNewTokens: 64}
  evaluation: {every: 20, samples: 4, metric: sokoban/pass@1}
  trainer: {gpus: 1}
