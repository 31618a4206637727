apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: towers}
spec:
  steps: 1
  model: {name: model, maxLength: 32, lora: {rank: 2}}
  environments:
    - name: letters
      dataset:
        path: tasks.jsonl
        rewards: [{name: regex, config: {pattern: "[a-z]"}}]
  algorithm: {learningRate: 1e-2, groupSize: 4, groupsPerStep: 2}
  sampling: {maxNewTokens: 6}
  evaluation: {episodes: 0}
  inference: {engine: transformers}
