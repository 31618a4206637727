# Runs an RLlib script instead of the built-in trainer. Start it with rljob run or rljob submit.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: rllib}
spec:
  entrypoint: {command: [python, train.py]}
  code:
    path: rllib
    requirements: [dm-tree, gymnasium==1.2.2, lz4, ormsgpack, pandas, scipy, tensorboardX]
  steps: 20
  checkpoint: {every: 2}
  rollout:
    resources: {requests: {cpu: 250m}, limits: {cpu: 1}}
