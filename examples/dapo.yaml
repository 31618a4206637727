# DAPO as published (Yu et al., 2025, arXiv 2503.14476): Qwen2.5-32B on DAPO-Math-17k, evaluated on AIME 2024.
# Weight decay, dual clipping and the cap on refills come from the authors' script, because the paper omits them.
# The job uses a local code folder, so start it on a cluster with: rljob submit examples/dapo.yaml
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: dapo
spec:
  steps: 340 # Each step makes 16 optimizer updates.
  model:
    name: Qwen/Qwen2.5-32B
    maxLength: 22528
  environments:
    - name: math
      dataset:
        path: hf://datasets/BytedTsinghua-SIA/DAPO-Math-17k
        rewards:
          - {name: math, weight: 2} # Gives the same advantages as the paper's rewards of +1 and -1.
          - {function: "dapo:overlong", label: overlong, config: {limit: 20480, buffer: 4096}}
    - name: aime
      weight: 0
      dataset:
        path: hf://datasets/BytedTsinghua-SIA/AIME-2024 # The dataset repeats its 30 problems; duplicates are dropped.
        rewards: [{name: math}]
      evaluation:
        samples: 32
        sampling: {temperature: 1.0, topP: 0.7}
  code: {path: code}
  algorithm:
    groupSize: 16
    groupsPerStep: 512
    minibatches: 16
    maxRefills: 14848 # Up to 10 batches of 1,536 tasks per step, in total.
    maxStaleness: 0
    learningRate: 1.0e-6
    weightDecay: 0.1
    schedule: {warmupSteps: 20}
    advantage: {divideByStd: true}
    # The paper's best run penalises long replies but trains on them. For its overlong filtering, set maskTruncated: true.
    loss: {clipLow: 0.2, clipHigh: 0.28, dualClip: 10, average: token}
  sampling: {maxNewTokens: 20480}
  evaluation: {every: 5}
  trainer: {replicas: 16, gpus: 8}
  inference: {tensorParallel: 4}
