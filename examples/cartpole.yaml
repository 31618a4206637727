# PPO on a Gymnasium environment, with default settings. It needs no GPU and no files.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: cartpole
spec:
  steps: 30
  environments:
    - name: cartpole
      gymnasium: {id: CartPole-v1}
  evaluation: {every: 5, video: true}
