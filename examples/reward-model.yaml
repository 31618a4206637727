# Teaches a 135M model to write warmly, from a sentiment classifier that the job hosts. It needs no GPU and no files.
#
#   rljob run examples/reward-model.yaml
#
# A preference model takes the same entries, with no `config`:
#
#   rewardModels: [{id: sentiment, name: Skywork/Skywork-Reward-V2-Qwen3-0.6B, gpus: 1}]
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: reward-model
spec:
  steps: 10
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    maxLength: 128
  rewardModels:
    - id: sentiment
      name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  environments:
    - name: reviews
      dataset:
        path: builtin://larger
        promptTemplate: "Review the film Room {{ answer }} in a few words."
        rewards:
          - name: classifier
            model: sentiment
            config: {output: POSITIVE, format: reply}
  algorithm:
    groupSize: 4
    groupsPerStep: 4
    learningRate: 2e-5
  sampling: {maxNewTokens: 12}
  evaluation: {episodes: 16}
