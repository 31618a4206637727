# A small model learns from a larger one of its family on GSM8K's questions, on two GPUs. The reward only measures the
# held-out progress. The trainer's GPU holds the teacher too.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: distill
spec:
  steps: 100
  model:
    name: Qwen/Qwen2.5-0.5B-Instruct
    maxLength: 1024
  teacher:
    name: Qwen/Qwen2.5-7B-Instruct
    # For a teacher that does not fit there:
    # inference: {gpus: 4, tensorParallel: 4}
  environments:
    - name: gsm8k
      dataset:
        path: hf://datasets/openai/gsm8k
        subset: main
        systemPrompt: Reason step by step, and put your final answer in \boxed{}.
        rewards:
          - name: math
  algorithm: {name: distill, groupSize: 1, groupsPerStep: 128, learningRate: 1.0e-5}
  sampling: {maxNewTokens: 512}
  evaluation: {every: 20, episodes: 256}
  trainer: {gpus: 1}
  inference: {gpus: 1}
