# Made from the models in crds/rljob_api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rljobs.rljob.dev
spec:
  group: rljob.dev
  scope: Namespaced
  names:
    kind: RLJob
    listKind: RLJobList
    plural: rljobs
    singular: rljob
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Step
      type: string
      jsonPath: .status.summary.step
    - name: Reward
      type: string
      jsonPath: .status.summary.reward
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Reason
      type: string
      jsonPath: .status.reason
    - name: Message
      type: string
      jsonPath: .status.message
    schema:
      openAPIV3Schema:
        description: An RLJob trains a model by reinforcement learning, on a Ray cluster of its own.
        type: object
        required:
        - spec
        properties:
          spec:
            description: One reinforcement learning run.
            properties:
              mode:
                description: What the job does.
                type: string
                enum:
                - train
                default: train
              steps:
                description: Training steps in all.
                maximum: 2147483647
                minimum: 1
                type: integer
              seed:
                description: Decides the order of the tasks and every sample.
                maximum: 4294967295
                minimum: 0
                type: integer
                default: 0
              model:
                properties:
                  name:
                    description: A Hugging Face hub id, or a folder, with safetensors weights.
                    minLength: 1
                    type: string
                  revision:
                    minLength: 1
                    type: string
                    description: A branch, tag or commit on the hub. The run keeps to the commit that this names when it starts.
                  maxLength:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The most tokens in a prompt and its reply together. By default the model's own limit, up
                      to 8192.
                  chatTemplate:
                    minLength: 1
                    type: string
                    description: A Jinja chat template to use in place of the tokenizer's.
                  chatTemplateArgs:
                    description: Variables for the chat template, such as enable_thinking.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  toolParser:
                    enum:
                    - hermes
                    - llama3_json
                    type: string
                    description: 'How the model writes tool calls: hermes for Qwen, llama3_json for Llama. By default as its
                      template shows.'
                  trustRemoteCode:
                    description: Whether to run Python code that comes with the model.
                    type: boolean
                    default: false
                required:
                - name
                type: object
                description: The language model to train.
              environments:
                description: The tasks and their rewards.
                items:
                  properties:
                    name:
                      description: Names this environment in metrics and episodes.
                      maxLength: 63
                      pattern: ^[A-Za-z0-9][-_.A-Za-z0-9]*$
                      type: string
                    weight:
                      description: Its share of the training tasks, against the other environments' weights. 0 is for evaluation
                        only.
                      minimum: 0
                      type: number
                      default: 1.0
                    dataset:
                      properties:
                        path:
                          description: 'The training tasks: a file, a folder or a glob, here or at an address such as hf://
                            or s3://.'
                          minLength: 1
                          type: string
                        evalPath:
                          minLength: 1
                          type: string
                          description: The held-out tasks. By default the validation or test split of a folder, or else some
                            of the training tasks.
                        subset:
                          minLength: 1
                          type: string
                          description: Which subset to take from a folder or a hub data set that has several.
                        promptColumn:
                          minLength: 1
                          type: string
                          description: The column with the prompt, as text or as chat messages. Usual names are recognised
                            without it.
                        answerColumn:
                          minLength: 1
                          type: string
                          description: The column with the reference answer. Usual names are recognised without it.
                        promptTemplate:
                          minLength: 1
                          type: string
                          description: A Jinja template that makes the user's message from the row's columns, as in {{ question
                            }}.
                        systemPrompt:
                          minLength: 1
                          type: string
                          description: A system message for every task that has none of its own.
                        examples:
                          description: Exchanges shown before every prompt.
                          items:
                            properties:
                              prompt:
                                description: What the user says.
                                minLength: 1
                                type: string
                              reply:
                                description: What the model should answer.
                                minLength: 1
                                type: string
                            required:
                            - prompt
                            - reply
                            type: object
                          maxItems: 64
                          type: array
                        rewards:
                          description: How a reply is scored.
                          items:
                            properties:
                              name:
                                enum:
                                - math
                                - exact
                                - regex
                                - choice
                                - judge
                                type: string
                                description: A built-in reward.
                              function:
                                maxLength: 253
                                pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                                type: string
                                description: Your own function, as module:attribute.
                              weight:
                                description: An episode's reward is the sum of its parts, each times its weight.
                                type: number
                                default: 1.0
                              config:
                                description: Further keyword arguments for the function, such as the judge's url.
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              batch:
                                description: Whether the function has TRL's signature, and scores a whole group in one call.
                                type: boolean
                                default: false
                              timeout:
                                maxLength: 32
                                pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                                type: string
                                description: How long one call may take before its process is killed. By default timeouts.call.
                              onError:
                                type: number
                                description: The score to give if the function raises or times out. Without it, the episode
                                  is a fault and is left out.
                            type: object
                            x-kubernetes-validations:
                            - rule: has(self.name) != has(self.function)
                              message: a reward takes exactly one of name and function
                            - rule: '!self.batch || has(self.function)'
                              message: batch applies only to a function of your own
                          maxItems: 32
                          minItems: 1
                          type: array
                        tools:
                          description: Functions that the model may call, each as module:attribute. The first reply that calls
                            none is scored.
                          items:
                            maxLength: 253
                            pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                            type: string
                          maxItems: 128
                          type: array
                        maxTurns:
                          description: With tools, the most replies in an episode. By default 8.
                          maximum: 10000
                          minimum: 1
                          type: integer
                      required:
                      - path
                      - rewards
                      type: object
                      description: Tasks from files, and rewards for the replies.
                      x-kubernetes-validations:
                      - rule: '!has(self.maxTurns) || (has(self.tools) && size(self.tools) > 0)'
                        message: maxTurns applies only to a data set with tools
                    text:
                      properties:
                        id:
                          enum:
                          - sokoban
                          - frozenlake
                          - webshop
                          type: string
                          description: A built-in environment.
                        class:
                          maxLength: 253
                          pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                          type: string
                          description: Your own class with reset and step, as module:attribute.
                        config:
                          description: Keyword arguments for it. A relative path among them starts at the manifest's folder.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxTurns:
                          description: The most replies in an episode.
                          maximum: 10000
                          minimum: 1
                          type: integer
                          default: 10
                        systemPrompt:
                          minLength: 1
                          type: string
                          description: A system message before the first observation.
                        onError:
                          type: number
                          description: The reward of a step that raises, hangs or crashes, which then ends the episode. Without
                            it, that is a fault.
                        concurrency:
                          description: The most episodes that a rollout worker plays at a time. Each has a process and an
                            instance to itself.
                          maximum: 512
                          minimum: 1
                          type: integer
                          default: 64
                      type: object
                      description: An environment that takes replies as actions over several turns, and gives its own rewards.
                      x-kubernetes-validations:
                      - rule: has(self.id) != has(self.class)
                        message: a text environment takes exactly one of id and class
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - rule: has(self.dataset) != has(self.text)
                    message: an environment takes exactly one of dataset and text
                maxItems: 64
                minItems: 1
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              algorithm:
                properties:
                  name:
                    description: The algorithm. By default grpo.
                    type: string
                    enum:
                    - grpo
                  learningRate:
                    description: AdamW's learning rate. By default 1e-06.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  groupSize:
                    description: Replies sampled for each task. They are compared with each other. By default 8.
                    maximum: 4096
                    minimum: 1
                    type: integer
                  groupsPerStep:
                    description: Tasks in one training step. By default 16.
                    maximum: 65536
                    minimum: 1
                    type: integer
                type: object
                description: How the model learns.
                x-kubernetes-validations:
                - rule: '!has(self.groupSize) || self.groupSize > 1'
                  message: 'with a groupSize of 1 every advantage would be zero, as a reply is compared with its group: use
                    2 or more'
              sampling:
                properties:
                  temperature:
                    description: 0 takes the likeliest token. By default 1, and 0 in an evaluation with one sample a task.
                    minimum: 0
                    type: number
                  maxNewTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The most tokens in a reply. By default half of model.maxLength, up to 1024.
                  topK:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Sample only among this many likeliest tokens. By default among all.
                  topP:
                    description: Sample only among the likeliest tokens that together have this probability. By default 1.0.
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    minimum: 0
                  stop:
                    description: Strings that end a reply. They are kept in it.
                    items:
                      minLength: 1
                      type: string
                    maxItems: 32
                    type: array
                type: object
                description: How replies are sampled in training. The model's generation_config.json gives only its end tokens.
              evaluation:
                properties:
                  every:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Steps between evaluations. One always runs before the first step, and one after the last.
                  episodes:
                    description: The most held-out tasks to evaluate in each environment. 0 turns evaluation off. By default
                      128.
                    maximum: 1000000
                    minimum: 0
                    type: integer
                  samples:
                    description: Episodes for each task, from which pass@k is estimated. By default 1.
                    maximum: 4096
                    minimum: 1
                    type: integer
                  sampling:
                    properties:
                      temperature:
                        description: 0 takes the likeliest token. By default 1, and 0 in an evaluation with one sample a task.
                        minimum: 0
                        type: number
                      maxNewTokens:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: The most tokens in a reply. By default half of model.maxLength, up to 1024.
                      topK:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: Sample only among this many likeliest tokens. By default among all.
                      topP:
                        description: Sample only among the likeliest tokens that together have this probability. By default
                          1.0.
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        minimum: 0
                      stop:
                        description: Strings that end a reply. They are kept in it.
                        items:
                          minLength: 1
                          type: string
                        maxItems: 32
                        type: array
                    type: object
                    description: How evaluation samples, where that differs from training.
                  metric:
                    description: 'What decides the best evaluation: reward, pass@K or a reward''s name; ENVIRONMENT/ in front
                      narrows it to one. By default reward.'
                    maxLength: 400
                    minLength: 1
                    type: string
                type: object
                description: How the model is measured on held-out tasks.
                x-kubernetes-validations:
                - rule: '!has(self.samples) || self.samples == 1 || !has(self.sampling) || !has(self.sampling.temperature)
                    || self.sampling.temperature > 0.0'
                  message: 'at temperature 0 all samples of a task are alike: remove samples, or raise the temperature'
              checkpoint:
                properties:
                  every:
                    description: Steps or time between checkpoints. The last step is always saved, and so is the best evaluation.
                    minimum: 1
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    anyOf:
                    - type: integer
                    - type: string
                    x-kubernetes-int-or-string: true
                    default: 30m
                  keep:
                    description: How many of the newest checkpoints to keep, beside the best.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    default: 2
                type: object
                description: When the run is saved.
              storage:
                properties:
                  claimName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: A PersistentVolumeClaim of any access mode. Each job has a folder of its own there.
                type: object
                description: Where the run's folder is. By default where the chart says, else on a claim that is deleted with
                  the job.
                x-kubernetes-validations:
                - rule: has(self.claimName)
                  message: storage needs a claimName
              code:
                properties:
                  path:
                    minLength: 1
                    type: string
                    description: A folder of Python modules. A relative path starts at the manifest's folder.
                  configMap:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: A ConfigMap in the job's namespace whose keys are Python files.
                  requirements:
                    description: 'Packages for your code alone: names with versions as for pip, or paths of wheels.'
                    items:
                      maxLength: 253
                      pattern: ^[^-@:\s][^@:\n]*$
                      type: string
                    maxItems: 64
                    type: array
                type: object
                description: Your Python modules, without building an image.
                x-kubernetes-validations:
                - rule: 'has(self.path) ? !has(self.configMap) : has(self.configMap) || has(self.requirements)'
                  message: code takes one of path and configMap, or only requirements
              trainer:
                properties:
                  resources:
                    properties:
                      requests:
                        description: What each pod reserves, as in a container.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          anyOf:
                          - type: integer
                          - type: string
                          x-kubernetes-int-or-string: true
                      limits:
                        description: The most that each pod may use, as in a container.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          anyOf:
                          - type: integer
                          - type: string
                          x-kubernetes-int-or-string: true
                    type: object
                    description: CPU, memory and other resources of each pod.
                    x-kubernetes-validations:
                    - rule: '!(has(self.requests) && ''nvidia.com/gpu'' in self.requests) && !(has(self.limits) && ''nvidia.com/gpu''
                        in self.limits)'
                      message: ask for GPUs with the field gpus, or they would be held and not used
                  pod:
                    properties:
                      image:
                        minLength: 1
                        type: string
                        description: An image with rljob installed. By default the one that the chart names.
                      imagePullSecrets:
                        description: As in a pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      env:
                        description: As in a container.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      envFrom:
                        description: As in a container.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumes:
                        description: As in a pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumeMounts:
                        description: As in a container.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      nodeSelector:
                        description: As in a pod.
                        type: object
                        additionalProperties:
                          type: string
                      tolerations:
                        description: As in a pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      serviceAccountName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        description: As in a pod. Its Kubernetes token is not mounted.
                      template:
                        description: A pod template, merged in last, for everything else. The job's container is named `main`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: Settings for these pods, merged over spec.pod.
                  replicas:
                    description: The number of pods. On one machine, each stands for its processes.
                    maximum: 4096
                    minimum: 1
                    type: integer
                    default: 1
                  gpus:
                    description: GPUs in each pod.
                    maximum: 128
                    minimum: 0
                    type: integer
                    default: 0
                  deepspeed:
                    properties:
                      zero:
                        maximum: 3
                        minimum: 1
                        type: integer
                        description: The ZeRO stage. By default 2, or 3 for a model of over 3 billion parameters on several
                          ranks.
                    type: object
                    description: How the model is spread over the ranks.
                type: object
                description: 'The DeepSpeed ranks: one for each GPU, or for each pod without GPUs.'
              inference:
                properties:
                  resources:
                    properties:
                      requests:
                        description: What each pod reserves, as in a container.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          anyOf:
                          - type: integer
                          - type: string
                          x-kubernetes-int-or-string: true
                      limits:
                        description: The most that each pod may use, as in a container.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          anyOf:
                          - type: integer
                          - type: string
                          x-kubernetes-int-or-string: true
                    type: object
                    description: CPU, memory and other resources of each pod.
                    x-kubernetes-validations:
                    - rule: '!(has(self.requests) && ''nvidia.com/gpu'' in self.requests) && !(has(self.limits) && ''nvidia.com/gpu''
                        in self.limits)'
                      message: ask for GPUs with the field gpus, or they would be held and not used
                  pod:
                    properties:
                      image:
                        minLength: 1
                        type: string
                        description: An image with rljob installed. By default the one that the chart names.
                      imagePullSecrets:
                        description: As in a pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      env:
                        description: As in a container.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      envFrom:
                        description: As in a container.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumes:
                        description: As in a pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumeMounts:
                        description: As in a container.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      nodeSelector:
                        description: As in a pod.
                        type: object
                        additionalProperties:
                          type: string
                      tolerations:
                        description: As in a pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      serviceAccountName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        description: As in a pod. Its Kubernetes token is not mounted.
                      template:
                        description: A pod template, merged in last, for everything else. The job's container is named `main`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: Settings for these pods, merged over spec.pod.
                  replicas:
                    description: The number of pods. On one machine, each stands for its processes.
                    maximum: 4096
                    minimum: 1
                    type: integer
                    default: 1
                  gpus:
                    description: GPUs in each pod.
                    maximum: 128
                    minimum: 0
                    type: integer
                    default: 0
                  engine:
                    enum:
                    - vllm
                    - transformers
                    type: string
                    description: By default vLLM where it can run, else transformers.
                  tensorParallel:
                    description: GPUs that share one vLLM engine.
                    maximum: 128
                    minimum: 1
                    type: integer
                    default: 1
                  gpuMemoryUtilization:
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    description: The share of a GPU's memory that vLLM takes. By default 0.85, or 0.3 on a trainer's GPU.
                    minimum: 0
                type: object
                description: The engines that sample replies. If only the trainer has GPUs, one engine shares each of those.
                x-kubernetes-validations:
                - rule: self.tensorParallel == 1 || (self.gpus > 0 && self.gpus % self.tensorParallel == 0)
                  message: tensorParallel must divide gpus, as an engine's GPUs are all in one pod
                - rule: '!has(self.engine) || self.engine == ''vllm'' || (self.tensorParallel == 1 && !has(self.gpuMemoryUtilization))'
                  message: tensorParallel and gpuMemoryUtilization apply only to the vllm engine
              rollout:
                properties:
                  resources:
                    properties:
                      requests:
                        description: What each pod reserves, as in a container.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          anyOf:
                          - type: integer
                          - type: string
                          x-kubernetes-int-or-string: true
                      limits:
                        description: The most that each pod may use, as in a container.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          anyOf:
                          - type: integer
                          - type: string
                          x-kubernetes-int-or-string: true
                    type: object
                    description: CPU, memory and other resources of each pod.
                    x-kubernetes-validations:
                    - rule: '!(has(self.requests) && ''nvidia.com/gpu'' in self.requests) && !(has(self.limits) && ''nvidia.com/gpu''
                        in self.limits)'
                      message: ask for GPUs with the field gpus, or they would be held and not used
                  pod:
                    properties:
                      image:
                        minLength: 1
                        type: string
                        description: An image with rljob installed. By default the one that the chart names.
                      imagePullSecrets:
                        description: As in a pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      env:
                        description: As in a container.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      envFrom:
                        description: As in a container.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumes:
                        description: As in a pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumeMounts:
                        description: As in a container.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      nodeSelector:
                        description: As in a pod.
                        type: object
                        additionalProperties:
                          type: string
                      tolerations:
                        description: As in a pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      serviceAccountName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        description: As in a pod. Its Kubernetes token is not mounted.
                      template:
                        description: A pod template, merged in last, for everything else. The job's container is named `main`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: Settings for these pods, merged over spec.pod.
                  replicas:
                    description: The number of pods. On one machine, each stands for its processes.
                    maximum: 4096
                    minimum: 1
                    type: integer
                    default: 1
                type: object
                description: The workers that run episodes and rewards.
              driver:
                properties:
                  resources:
                    properties:
                      requests:
                        description: What each pod reserves, as in a container.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          anyOf:
                          - type: integer
                          - type: string
                          x-kubernetes-int-or-string: true
                      limits:
                        description: The most that each pod may use, as in a container.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          anyOf:
                          - type: integer
                          - type: string
                          x-kubernetes-int-or-string: true
                    type: object
                    description: CPU, memory and other resources of each pod.
                    x-kubernetes-validations:
                    - rule: '!(has(self.requests) && ''nvidia.com/gpu'' in self.requests) && !(has(self.limits) && ''nvidia.com/gpu''
                        in self.limits)'
                      message: ask for GPUs with the field gpus, or they would be held and not used
                  pod:
                    properties:
                      image:
                        minLength: 1
                        type: string
                        description: An image with rljob installed. By default the one that the chart names.
                      imagePullSecrets:
                        description: As in a pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      env:
                        description: As in a container.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      envFrom:
                        description: As in a container.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumes:
                        description: As in a pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumeMounts:
                        description: As in a container.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      nodeSelector:
                        description: As in a pod.
                        type: object
                        additionalProperties:
                          type: string
                      tolerations:
                        description: As in a pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      serviceAccountName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        description: As in a pod. Its Kubernetes token is not mounted.
                      template:
                        description: A pod template, merged in last, for everything else. The job's container is named `main`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: Settings for these pods, merged over spec.pod.
                type: object
                description: The preflight, driver and Ray head pods.
              pod:
                properties:
                  image:
                    minLength: 1
                    type: string
                    description: An image with rljob installed. By default the one that the chart names.
                  imagePullSecrets:
                    description: As in a pod.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  env:
                    description: As in a container.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  envFrom:
                    description: As in a container.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  volumes:
                    description: As in a pod.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  volumeMounts:
                    description: As in a container.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  nodeSelector:
                    description: As in a pod.
                    type: object
                    additionalProperties:
                      type: string
                  tolerations:
                    description: As in a pod.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  serviceAccountName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: As in a pod. Its Kubernetes token is not mounted.
                  template:
                    description: A pod template, merged in last, for everything else. The job's container is named `main`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: Settings for every pod of the job, merged over the chart's.
              timeouts:
                properties:
                  startup:
                    description: How long each phase of the start may take, such as loading the model.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    default: 30m
                  step:
                    description: How long sampling, training, evaluating or saving may go without progress.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    default: 30m
                  call:
                    description: 'How long one call into your code may take: an import, a reward, a tool, a reset or a step.'
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    default: 2m
                type: object
                description: When an attempt counts as stalled, and when a call into your code does.
              backoffLimit:
                description: How often a failed attempt is tried again. Evictions and preemptions do not count.
                maximum: 1000
                minimum: 0
                type: integer
                default: 3
            required:
            - steps
            - model
            - environments
            type: object
            x-kubernetes-validations:
            - rule: '!has(self.sampling) || !has(self.sampling.temperature) || self.sampling.temperature > 0.0'
              message: 'at sampling.temperature 0 a group''s members are all alike, so nothing can be learned: use more than
                0'
            - rule: '!has(self.sampling) || !has(self.sampling.topK) || self.sampling.topK > 1'
              message: 'with sampling.topK 1 a group''s members are all alike, so nothing can be learned: use 2 or more'
            - rule: '!has(self.sampling) || !has(self.sampling.maxNewTokens) || !has(self.model.maxLength) || self.sampling.maxNewTokens
                < self.model.maxLength'
              message: 'sampling.maxNewTokens leaves no room for a prompt within model.maxLength: lower it, or raise that'
            - rule: self.environments.exists(e, e.weight > 0.0)
              message: every environment has weight 0, so there is nothing to train on
            - rule: self.environments.all(a, self.environments.exists_one(b, a.name == b.name))
              message: each environment needs a name of its own
            - rule: '!has(self.model.toolParser) || self.environments.exists(e, has(e.dataset) && has(e.dataset.tools))'
              message: model.toolParser applies only to a data set with tools
            - rule: '!has(self.inference) || !has(self.inference.gpuMemoryUtilization) || self.inference.gpus > 0 || (has(self.trainer)
                && self.trainer.gpus > 0)'
              message: inference.gpuMemoryUtilization applies only to a job with GPUs
            - rule: '!has(self.inference) || self.inference.gpus > 0 || !has(self.trainer) || self.trainer.gpus == 0 || (self.inference.replicas
                == 1 && !has(self.inference.resources) && !has(self.inference.pod))'
              message: 'without inference.gpus the engines share the trainer''s pods: set inference.gpus, or remove inference.replicas,
                resources and pod'
            - rule: self == oldSelf
              message: 'an RLJob''s spec cannot be edited: delete the job and apply it again, or give it a new name'
          status:
            description: Where the run stands.
            properties:
              step:
                description: The last finished step.
                type: integer
              lastStepTime:
                format: date-time
                type: string
                description: When that step finished.
              reward:
                type: number
                description: That step's mean episode reward.
              evaluation:
                properties:
                  first:
                    properties:
                      step:
                        description: The step after which it ran. 0 is before training.
                        type: integer
                      reward:
                        description: The mean reward of the scored episodes.
                        type: number
                      scored:
                        description: Episodes that got a reward.
                        type: integer
                      faulted:
                        description: Episodes left out because of a fault.
                        type: integer
                      metric:
                        type: number
                        description: The value of evaluation.metric, if that is not the reward.
                    required: &id001
                    - step
                    - reward
                    - scored
                    - faulted
                    type: object
                    description: The evaluation before training.
                  last:
                    properties:
                      step:
                        description: The step after which it ran. 0 is before training.
                        type: integer
                      reward:
                        description: The mean reward of the scored episodes.
                        type: number
                      scored:
                        description: Episodes that got a reward.
                        type: integer
                      faulted:
                        description: Episodes left out because of a fault.
                        type: integer
                      metric:
                        type: number
                        description: The value of evaluation.metric, if that is not the reward.
                    required: *id001
                    type: object
                    description: The newest evaluation.
                  best:
                    properties:
                      step:
                        description: The step after which it ran. 0 is before training.
                        type: integer
                      reward:
                        description: The mean reward of the scored episodes.
                        type: number
                      scored:
                        description: Episodes that got a reward.
                        type: integer
                      faulted:
                        description: Episodes left out because of a fault.
                        type: integer
                      metric:
                        type: number
                        description: The value of evaluation.metric, if that is not the reward.
                    required: *id001
                    type: object
                    description: The evaluation with the highest evaluation.metric; the earliest of equals.
                required:
                - first
                - last
                - best
                type: object
                description: Rewards on held-out tasks.
              checkpoint:
                properties:
                  latest:
                    properties:
                      step:
                        description: The last step in it.
                        type: integer
                      uri:
                        description: 'Where it is: a path, or pvc://CLAIM/PATH.'
                        maxLength: 4096
                        type: string
                    required: &id002
                    - step
                    - uri
                    type: object
                    description: The newest checkpoint.
                  best:
                    properties:
                      step:
                        description: The last step in it.
                        type: integer
                      uri:
                        description: 'Where it is: a path, or pvc://CLAIM/PATH.'
                        maxLength: 4096
                        type: string
                    required: *id002
                    type: object
                    description: The checkpoint with the best evaluation.
                required:
                - latest
                type: object
                description: What is saved.
              export:
                maxLength: 4096
                type: string
                description: 'Where the trained model is, once the job has succeeded: a path, or pvc://CLAIM/PATH.'
              phase:
                enum:
                - Pending
                - Preflight
                - Queued
                - Starting
                - Running
                - Restarting
                - Suspended
                - Succeeded
                - Failed
                type: string
                description: Running means that steps advance. Succeeded means that the last step is trained and saved.
              reason:
                type: string
                description: Why the job is in this phase, in one word.
              message:
                type: string
                description: The cause, and what to do about it.
              restarts:
                description: Attempts after the first.
                type: integer
              summary:
                properties:
                  step:
                    description: The step out of the total.
                    type: string
                  reward:
                    type: string
                    description: The reward, rounded.
                required:
                - step
                type: object
                description: Figures as kubectl get shows them.
              startTime:
                format: date-time
                type: string
                description: When the job was first seen.
              completionTime:
                format: date-time
                type: string
                description: When it succeeded or failed.
              resolved:
                description: What the preflight decided and saw. Every attempt keeps to it.
                properties:
                  engine:
                    description: The inference engine.
                    enum:
                    - vllm
                    - transformers
                    type: string
                  zero:
                    description: The ZeRO stage.
                    type: integer
                  maxLength:
                    description: The most tokens in a prompt and its reply.
                    type: integer
                  maxNewTokens:
                    description: The most tokens in a reply.
                    type: integer
                  parameters:
                    description: The size of the model.
                    type: integer
                  revision:
                    type: string
                    description: The model's commit on the hub.
                  modelDigest:
                    description: A fingerprint of the model's files.
                    type: string
                  codeDigest:
                    type: string
                    description: A fingerprint of the code.
                  requirements:
                    description: The packages that code.requirements adds to the image's, each at one version.
                    items:
                      type: string
                    type: array
                  dataDigests:
                    description: A fingerprint of each environment's tasks.
                    items:
                      type: string
                    type: array
                  toolTokens:
                    description: If any environment has tools, what they add to each one's prompts.
                    items:
                      type: integer
                    type: array
                  image:
                    type: string
                    description: The digest of the image that the preflight ran in, if its registry gave one.
                required:
                - engine
                - zero
                - maxLength
                - maxNewTokens
                - parameters
                - modelDigest
                - dataDigests
                type: object
              attempt:
                description: The operator's notes on the current try.
                properties:
                  number:
                    description: Counts from 1, and again from 1 once the preflight has passed.
                    type: integer
                  failures:
                    description: Earlier tries that count against backoffLimit.
                    type: integer
                  fromStep:
                    description: The newest checkpoint when this try began.
                    type: integer
                  notBefore:
                    format: date-time
                    type: string
                    description: When this try may start, after a failed one.
                  previous:
                    properties:
                      reason:
                        description: Why, in one word.
                        type: string
                      message:
                        description: Why, in a sentence.
                        type: string
                    required:
                    - reason
                    - message
                    type: object
                    description: How the try before this one ended.
                  podUid:
                    type: string
                    description: The preflight or driver pod, once it has been seen.
                  clusterUid:
                    type: string
                    description: The RayCluster, once it has been seen.
                  headUid:
                    type: string
                    description: The Ray head pod that the driver was started with.
                type: object
              conditions:
                description: For kubectl wait.
                items:
                  properties:
                    type:
                      description: Complete, Failed or Durable.
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, in a sentence.
                      type: string
                    lastTransitionTime:
                      description: When its status last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              observedGeneration:
                type: integer
                description: The generation of the spec that this status is about.
            type: object
