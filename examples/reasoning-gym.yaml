# GRPO on two of reasoning-gym's task generators, on one GPU. A third is only evaluated, to measure transfer.
# The job uses a local code folder, so start it on a cluster with: rljob submit examples/reasoning-gym.yaml
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: reasoning-gym
spec:
  steps: 200
  model:
    name: Qwen/Qwen2.5-1.5B-Instruct
    maxLength: 2048
  environments:
    - name: sums
      text:
        class: reasoning:ReasoningGym
        config: {task: chain_sum, min_terms: 4, max_terms: 8}
        systemPrompt: &format Reason step by step. Then put only your final answer between <answer> and </answer>.
        onError: 0 # Some scorers raise on an answer that they cannot parse.
    - name: legs
      text:
        class: reasoning:ReasoningGym
        config: {task: leg_counting}
        systemPrompt: *format
        onError: 0
    - name: divisors
      weight: 0
      text:
        class: reasoning:ReasoningGym
        config: {task: gcd}
        systemPrompt: *format
        onError: 0
  code:
    path: code
    requirements: [reasoning-gym==0.1.25]
  sampling: {maxNewTokens: 1024}
  evaluation: {every: 20}
  trainer: {gpus: 1}
