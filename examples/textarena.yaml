# GRPO on TextArena's Guess The Number, on one GPU.
# The job uses a local code folder, so start it on a cluster with: rljob submit examples/textarena.yaml
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: textarena
spec:
  steps: 200
  model:
    name: Qwen/Qwen2.5-1.5B-Instruct
    maxLength: 8192
  environments:
    - name: guess
      text:
        class: arena:TextArena
        config: {game: GuessTheNumber-v0}
        maxTurns: 22 # The game pays only when it ends: at its 11th move at the latest, each with a second try.
  code:
    path: code
    requirements: [textarena==0.7.4]
  sampling: {maxNewTokens: 256}
  evaluation: {every: 20}
  trainer: {gpus: 1}
