apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: format-2}
spec:
  steps: 1000
  seed: 7
  model: {name: model, maxLength: 32}
  environments:
    - name: letters
      dataset:
        path: tasks.jsonl
        rewards: [{name: regex, config: {pattern: "[a-z]"}}]
  algorithm:
    name: ppo
    learningRate: 1e-2
    groupSize: 2
    groupsPerStep: 2
    maxStaleness: 1
    loss: {kl: 0.01}
  sampling: {maxNewTokens: 4}
  evaluation: {episodes: 2}
  checkpoint: {keep: 1}
  inference: {engine: transformers}
