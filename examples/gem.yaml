# GRPO on GEM's 4×4 Sudoku, on one GPU.
# The job uses a local code folder, so start it on a cluster with: rljob submit examples/gem.yaml
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: gem
spec:
  steps: 200
  model:
    name: Qwen/Qwen2.5-1.5B-Instruct
    maxLength: 8192
  environments:
    - name: sudoku
      text:
        class: gem_games:Gem
        config: {game: "game:Sudoku-v0-easy"}
        maxTurns: 15 # The game's own limit.
  code:
    path: code
    requirements: [gem-llm==0.1.0]
  sampling: {maxNewTokens: 256}
  evaluation: {every: 20}
  trainer: {gpus: 1}
