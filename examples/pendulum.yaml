# Searches over the learning rate and the network size. Watch it with: kubectl get rlsweeps -w
apiVersion: rljob.dev/v1alpha1
kind: RLSweep
metadata:
  name: pendulum
spec:
  trials: 12
  parallel: 2
  parameters:
    - {path: algorithm.learningRate, min: 1.0e-4, max: 1.0e-2, scale: log}
    - {path: network.hidden, values: [[32], [64, 64], [256, 256]]}
  template:
    spec:
      steps: 40
      environments:
        - name: pendulum
          gymnasium: {id: Pendulum-v1}
      evaluation: {every: 10}
