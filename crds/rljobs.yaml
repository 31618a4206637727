# Generated from the models in crds/rljob_api by `make generate`.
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
    - name: Eval-Loss
      type: string
      jsonPath: .status.summary.heldOutLoss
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
        description: An RLJob trains a model by reinforcement learning, on its own Ray cluster.
        type: object
        required:
        - spec
        properties:
          spec:
            description: The specification of one reinforcement learning run.
            properties:
              mode:
                description: What the job does. `train` trains the model. `evaluate` runs one evaluation, and `rollout` samples
                  and stores the episodes of each step; neither of those trains.
                enum:
                - train
                - evaluate
                - rollout
                type: string
                default: train
              steps:
                description: The total number of training steps. Required unless the job has an entrypoint or only evaluates.
                  Raising it extends the run, even after it has finished.
                maximum: 2147483647
                minimum: 1
                type: integer
              seed:
                description: The random seed, which determines the order of the tasks and all sampling.
                maximum: 4294967295
                minimum: 0
                type: integer
                default: 0
              entrypoint:
                description: Your own Ray program, such as an RLlib or verl script. It replaces `model`, `environments` and
                  `algorithm`.
                properties:
                  command:
                    description: The program and its arguments, run without a shell in the driver's pod. It starts in the
                      folder of `spec.code` if there is one, and ray.init() connects it to the job's Ray cluster.
                    items:
                      type: string
                    maxItems: 1024
                    minItems: 1
                    type: array
                  mountStorage:
                    description: Whether the worker pods also mount the job's PersistentVolumeClaim. If they run on several
                      nodes, the claim must be ReadWriteMany.
                    type: boolean
                    default: false
                  sandbox:
                    description: Allows the entrypoint to request sandboxes, which get these settings.
                    properties:
                      resources:
                        description: The compute resources of each sandbox. The limits default to what the task asks for,
                          or else to 1 CPU, 2Gi of memory and 10Gi of disk. A limit above the Helm chart's `sandboxPolicy.maxResources`
                          is refused.
                        properties:
                          requests:
                            description: The resources that each pod reserves, as in a container spec.
                            type: object
                            additionalProperties:
                              minimum: 0
                              pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                              anyOf:
                              - type: integer
                              - type: string
                              x-kubernetes-int-or-string: true
                          limits:
                            description: The maximum resources that each pod may use, as in a container spec.
                            type: object
                            additionalProperties:
                              minimum: 0
                              pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                              anyOf:
                              - type: integer
                              - type: string
                              x-kubernetes-int-or-string: true
                        type: object
                        x-kubernetes-validations:
                        - rule: '!(has(self.requests) && ''nvidia.com/gpu'' in self.requests) && !(has(self.limits) && ''nvidia.com/gpu''
                            in self.limits)'
                          message: 'request GPUs with the field gpus: GPUs in resources would be reserved but not used'
                      runAsUser:
                        description: The user ID that runs commands in the sandbox. 0 is root, which on a cluster needs `sandboxPolicy.allowRoot`
                          in the Helm chart.
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                        default: 1000
                      runtimeClassName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        description: The RuntimeClass of the sandbox's pod, such as one for gVisor or Kata.
                      pod:
                        description: Scheduling and image pull settings of the sandbox's pod.
                        properties:
                          imagePullSecrets:
                            description: Secrets for pulling the sandbox's images, as in a Pod spec. Those in `spec.pod.imagePullSecrets`
                              are used too.
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          nodeSelector:
                            description: Labels that the sandbox's node must have, as in a Pod spec.
                            type: object
                            additionalProperties:
                              type: string
                          tolerations:
                            description: Tolerations of the sandbox's pod, as in a Pod spec.
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                        type: object
                      egress:
                        description: The sandbox's outbound network access. By default it has none. Any access needs `sandboxPolicy.allowEgress`
                          in the Helm chart, or `spec.sandboxes.allowUnisolated` in a local run.
                        properties:
                          setup:
                            description: Network access while the setup commands run. `none` blocks everything. `allowed`
                              permits DNS and the destinations in `allow`. `internet` also permits every address outside the
                              Helm chart's `sandboxPolicy.barred`, which by default lists the private ranges.
                            enum: &id001
                            - none
                            - allowed
                            - internet
                            type: string
                            default: none
                          agent:
                            description: Network access while the agent runs, with the same levels as `setup`. A Harbor task
                              can turn it off. The agent needs no network access to call the model.
                            enum: &id002
                            - none
                            - allowed
                            - internet
                            type: string
                            default: none
                          verifier:
                            description: Network access while the tests run, with the same levels as `setup`. A Harbor task
                              can turn it off.
                            enum: &id003
                            - none
                            - allowed
                            - internet
                            type: string
                            default: none
                          allow:
                            description: The destinations that the sandbox may connect to at the levels `allowed` and `internet`,
                              such as a private package mirror.
                            items:
                              description: A network destination that a sandbox may connect to.
                              properties:
                                cidr:
                                  description: The range of IP addresses, in CIDR notation.
                                  maxLength: 43
                                  pattern: ^[0-9a-f.:]+/[0-9]{1,3}$
                                  type: string
                                ports:
                                  description: The TCP ports that are allowed at these addresses. Defaults to all ports.
                                  items:
                                    maximum: 65535
                                    minimum: 1
                                    type: integer
                                  maxItems: 32
                                  type: array
                              required: &id004
                              - cidr
                              type: object
                            maxItems: 32
                            type: array
                        type: object
                        x-kubernetes-validations:
                        - rule: 'has(self.allow) && size(self.allow) > 0 ? self.setup != ''none'' || self.agent != ''none''
                            || self.verifier != ''none'' : self.setup != ''allowed'' && self.agent != ''allowed'' && self.verifier
                            != ''allowed'''
                          message: the level allowed needs a list of destinations in allow, and allow needs a phase that is
                            set to allowed or internet
                    type: object
                required:
                - command
                type: object
              from:
                description: Starts the job from another run's checkpoint. The model, environments and code are inherited
                  from the checkpoint unless this spec sets them. With `from.resume`, more is inherited.
                properties:
                  job:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: The name of an RLJob in the same namespace, or the name or ID of a stored run that `rljob
                      runs` lists.
                  sweep:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: The name of an RLSweep in the same namespace, whose best trial is used. The job waits for
                      the sweep to end.
                  path:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: A run folder, a local sweep's folder or a single checkpoint, as a path, pvc://CLAIM/PATH
                      or s3://BUCKET/PATH.
                  checkpoint:
                    description: 'The checkpoint to use: `best`, `latest` or a step number. Defaults to `latest`.'
                    minimum: 1
                    pattern: ^(best|latest)$
                    anyOf:
                    - type: integer
                    - type: string
                    x-kubernetes-int-or-string: true
                  resume:
                    type: boolean
                    description: 'Whether to continue that run: to restore its optimizer state, step and position in the data,
                      and to inherit its `seed`, `algorithm`, `sampling` and `evaluation`. `spec.steps` then includes the
                      steps already trained. Defaults to false, which loads only the weights and starts at step 0.'
                type: object
                x-kubernetes-validations:
                - rule: '[has(self.job), has(self.sweep), has(self.path)].exists_one(given, given)'
                  message: from takes exactly one of job, sweep and path
              environments:
                description: The sources of tasks and rewards. With `from`, each environment replaces the checkpoint's environment
                  of the same name, or is added if there is none.
                items:
                  description: A named source of tasks and their rewards.
                  properties:
                    name:
                      description: The environment's name in metrics and stored episodes.
                      maxLength: 63
                      pattern: ^[A-Za-z0-9][-_.A-Za-z0-9]*$
                      type: string
                    weight:
                      description: The environment's share of the training tasks, or for Gymnasium of the transitions, relative
                        to the other environments' weights. An environment with weight 0 is a benchmark, which is only evaluated.
                      minimum: 0
                      type: number
                      default: 1.0
                    evaluation:
                      description: Evaluation settings for this environment, which override `spec.evaluation`.
                      properties:
                        episodes:
                          maximum: 1000000
                          minimum: 0
                          type: integer
                          description: The maximum number of held-out tasks. Defaults to `spec.evaluation.episodes`, or to
                            all tasks for a dataset or agent environment with weight 0.
                        samples:
                          maximum: 4096
                          minimum: 1
                          type: integer
                          description: The number of episodes for each held-out task. Defaults to `spec.evaluation.samples`.
                        sampling:
                          description: Sampling settings for this environment's evaluation, which override `spec.evaluation.sampling`.
                          properties:
                            temperature:
                              description: The sampling temperature. 0 always picks the most likely token. Defaults to 1,
                                or to 0 in an evaluation with one sample per task.
                              minimum: 0
                              type: number
                            maxNewTokens:
                              maximum: 2147483647
                              minimum: 1
                              type: integer
                              description: The maximum number of tokens in one reply. Defaults to half of `model.maxLength`,
                                up to 1024.
                            topK:
                              maximum: 2147483647
                              minimum: 1
                              type: integer
                              description: Restricts sampling to this number of most likely tokens. By default there is no
                                restriction.
                            topP:
                              description: Restricts sampling to the most likely tokens whose probabilities add up to this
                                value. Defaults to 1.0.
                              exclusiveMinimum: true
                              maximum: 1
                              type: number
                              minimum: 0
                            stop:
                              description: Strings that end a reply. A stop string stays in the reply, but is not part of
                                the answer.
                              items:
                                minLength: 1
                                type: string
                              maxItems: 32
                              type: array
                          type: object
                      type: object
                      x-kubernetes-validations:
                      - rule: '!has(self.samples) || self.samples == 1 || !has(self.sampling) || !has(self.sampling.temperature)
                          || self.sampling.temperature > 0.0'
                        message: 'at temperature 0 all samples of a task are identical: remove samples, or raise the temperature'
                    dataset:
                      description: An environment that reads tasks from files, and scores replies with reward functions.
                      properties:
                        path:
                          description: 'The training tasks: a file, a folder or a glob, either local or at a URL such as hf://
                            or s3://.'
                          minLength: 1
                          type: string
                        evalPath:
                          minLength: 1
                          type: string
                          description: The held-out tasks. Defaults to the validation or test split in `path`. If there is
                            none, up to a fifth of the training tasks are held out.
                        subset:
                          minLength: 1
                          type: string
                          description: The subset to read from a folder or Hub dataset that has several, or the sheet to read
                            from a workbook.
                        encoding:
                          maxLength: 32
                          minLength: 1
                          type: string
                          description: The character encoding of text files, such as cp1250. By default it is detected.
                        promptColumn:
                          minLength: 1
                          type: string
                          description: The column that holds the prompt, as text or as chat messages. Common column names
                            are recognised automatically.
                        answerColumn:
                          minLength: 1
                          type: string
                          description: The column that holds the reference answer. Common column names are recognised automatically.
                        completionColumn:
                          minLength: 1
                          type: string
                          description: For sft, the column that holds the reply to train on, as text or as chat messages.
                            Common column names are recognised automatically. A conversation that ends with its reply needs
                            none.
                        imageColumn:
                          minLength: 1
                          type: string
                          description: The column that holds each row's image or list of images, as bytes, data URLs or paths.
                            Common column names, such as `image` and `images`, are recognised automatically.
                        ignoreColumns:
                          items:
                            minLength: 1
                            type: string
                          maxItems: 64
                          type: array
                          description: Columns to leave out of the prompt even though their names suggest that they belong
                            in it, such as `system`, `tools` or `images`. Otherwise such a column is added to the prompt,
                            or the job is refused if it cannot be.
                        promptTemplate:
                          minLength: 1
                          type: string
                          description: A Jinja template that builds the user's message from the dataset row's columns, as
                            in {{ question }}.
                        systemPrompt:
                          minLength: 1
                          type: string
                          description: A system message for every task that does not have its own.
                        examples:
                          description: Few-shot examples, which are shown before every prompt.
                          items:
                            description: A few-shot example.
                            properties:
                              prompt:
                                description: The user's message.
                                minLength: 1
                                type: string
                              reply:
                                description: The reply that the model should give.
                                minLength: 1
                                type: string
                            required:
                            - prompt
                            - reply
                            type: object
                          maxItems: 64
                          type: array
                        rewards:
                          description: The rewards that score each reply. They are required, except for sft and distill. For
                            sft they score only the replies that are sampled to evaluate, for which the job then starts an
                            inference engine.
                          items:
                            description: One part of a dataset environment's reward.
                            properties:
                              name:
                                enum:
                                - math
                                - exact
                                - regex
                                - choice
                                - judge
                                - code
                                - classifier
                                type: string
                                description: The name of a built-in reward. `code` runs the dataset row's unit tests in a
                                  sandbox.
                              function:
                                maxLength: 253
                                pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                                type: string
                                description: Your own reward function, as module:attribute.
                              model:
                                maxLength: 24
                                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                                type: string
                                description: The `id` of an entry of `spec.rewardModels`. `classifier` needs one, and `judge`
                                  takes one in place of a URL. A function that names a classifier gets its score as the argument
                                  `model_score`.
                              label:
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-_.A-Za-z0-9]*$
                                type: string
                                description: The name of this reward in metrics and stored episodes. Defaults to its `name`
                                  or `function`.
                              success:
                                type: boolean
                                description: Whether this reward decides if an episode is a success, for pass@k. A success
                                  needs a score of at least 1 from each reward that decides. By default, the one built-in
                                  reward that checks the answer decides, or else the only reward.
                              weight:
                                description: The weight of this reward. An episode's reward is the weighted sum of all rewards
                                  in the list.
                                type: number
                                default: 1.0
                              config:
                                description: Additional keyword arguments for the reward, such as the judge's `url`.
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
                                description: The time limit for one call, after which its process is killed. Defaults to `spec.timeouts.call`,
                                  or 10s for the `code` reward.
                              onError:
                                type: number
                                description: The score to give if the function raises or times out. If this is not set, such
                                  an episode is a fault.
                            type: object
                            x-kubernetes-validations:
                            - rule: has(self.name) != has(self.function)
                              message: a reward takes exactly one of name and function
                            - rule: '!has(self.onError) || !has(self.name) || self.name != ''code'''
                              message: 'onError does not apply to the code reward: code that fails scores 0, and a lost sandbox
                                is a fault'
                            - rule: '!self.batch || has(self.function)'
                              message: batch applies only to a function of your own
                            - rule: has(self.model) || !has(self.name) || self.name != 'classifier'
                              message: the classifier reward needs model, the id of an entry of spec.rewardModels
                            - rule: '!has(self.model) || !has(self.name) || self.name in [''classifier'', ''judge'']'
                              message: model applies only to classifier, judge, or a function of your own
                            - rule: '!has(self.timeout) || !has(self.model) || !has(self.name)'
                              message: 'timeout does not apply to a hosted model, whose calls wait their turn: spec.timeouts.step
                                limits a hang'
                          maxItems: 32
                          minItems: 1
                          type: array
                        tools:
                          description: Functions that the model can call, each as module:attribute. The episode ends, and
                            is scored, at the first reply without a tool call or after `maxTurns` replies.
                          items:
                            maxLength: 253
                            pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                            type: string
                          maxItems: 128
                          type: array
                        maxTurns:
                          description: With tools, the maximum number of replies in an episode. Defaults to 8.
                          maximum: 10000
                          minimum: 1
                          type: integer
                        sandbox:
                          description: The sandbox in which the `code` reward runs the tests.
                          properties:
                            resources:
                              description: The compute resources of each sandbox. The limits default to what the task asks
                                for, or else to 1 CPU, 2Gi of memory and 10Gi of disk. A limit above the Helm chart's `sandboxPolicy.maxResources`
                                is refused.
                              properties:
                                requests:
                                  description: The resources that each pod reserves, as in a container spec.
                                  type: object
                                  additionalProperties:
                                    minimum: 0
                                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                                    anyOf:
                                    - type: integer
                                    - type: string
                                    x-kubernetes-int-or-string: true
                                limits:
                                  description: The maximum resources that each pod may use, as in a container spec.
                                  type: object
                                  additionalProperties:
                                    minimum: 0
                                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                                    anyOf:
                                    - type: integer
                                    - type: string
                                    x-kubernetes-int-or-string: true
                              type: object
                              x-kubernetes-validations:
                              - rule: '!(has(self.requests) && ''nvidia.com/gpu'' in self.requests) && !(has(self.limits)
                                  && ''nvidia.com/gpu'' in self.limits)'
                                message: 'request GPUs with the field gpus: GPUs in resources would be reserved but not used'
                            runAsUser:
                              description: The user ID that runs commands in the sandbox. 0 is root, which on a cluster needs
                                `sandboxPolicy.allowRoot` in the Helm chart.
                              maximum: 2147483647
                              minimum: 0
                              type: integer
                              default: 1000
                            runtimeClassName:
                              maxLength: 253
                              pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                              type: string
                              description: The RuntimeClass of the sandbox's pod, such as one for gVisor or Kata.
                            pod:
                              description: Scheduling and image pull settings of the sandbox's pod.
                              properties:
                                imagePullSecrets:
                                  description: Secrets for pulling the sandbox's images, as in a Pod spec. Those in `spec.pod.imagePullSecrets`
                                    are used too.
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  type: array
                                nodeSelector:
                                  description: Labels that the sandbox's node must have, as in a Pod spec.
                                  type: object
                                  additionalProperties:
                                    type: string
                                tolerations:
                                  description: Tolerations of the sandbox's pod, as in a Pod spec.
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  type: array
                              type: object
                            image:
                              maxLength: 512
                              pattern: ^[A-Za-z0-9][-_.:/@A-Za-z0-9]*$
                              type: string
                              description: The sandbox's container image, which must have python3. Defaults to the Helm chart's
                                `sandboxPolicy.helper` image, which is normally the operator's and not the training image.
                                In a local run it defaults to this machine's files.
                          type: object
                      required:
                      - path
                      type: object
                      x-kubernetes-validations:
                      - rule: '!has(self.sandbox) || has(self.rewards) && self.rewards.exists(r, has(r.name) && r.name ==
                          ''code'')'
                        message: sandbox applies only to a dataset with the code reward
                      - rule: '!has(self.maxTurns) || (has(self.tools) && size(self.tools) > 0)'
                        message: maxTurns applies only to a dataset with tools
                    text:
                      description: A multi-turn environment that takes the model's replies as actions, and computes its own
                        rewards.
                      properties:
                        id:
                          enum:
                          - sokoban
                          - frozenlake
                          - webshop
                          type: string
                          description: The name of a built-in environment.
                        class:
                          maxLength: 253
                          pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                          type: string
                          description: Your own environment class with `reset` and `step` methods, as module:attribute.
                        openenv:
                          description: An OpenEnv server, which runs from its own image in a sandbox.
                          properties:
                            image:
                              description: The server's container image. It must have python3.
                              maxLength: 512
                              pattern: ^[A-Za-z0-9][-_.:/@A-Za-z0-9]*$
                              type: string
                            command:
                              items:
                                type: string
                              maxItems: 64
                              minItems: 1
                              type: array
                              description: The command that starts the server, as in a Pod spec. Defaults to the image's own.
                            env:
                              description: Environment variables for the server.
                              maxProperties: 64
                              type: object
                              additionalProperties:
                                type: string
                            port:
                              description: The port on which the server listens.
                              maximum: 65535
                              minimum: 1
                              type: integer
                              default: 8000
                            startTimeout:
                              description: How long the server may take to listen, once its image has been pulled. At most
                                1h counts.
                              maxLength: 32
                              pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                              type: string
                              default: 3m
                            tasks:
                              description: The tasks, for a server whose `reset` selects them by arguments such as `split`
                                and `index`. By default a task is a seed.
                              properties:
                                path:
                                  description: 'The training tasks: a file, a folder or a glob, as in a dataset.'
                                  minLength: 1
                                  type: string
                                evalPath:
                                  minLength: 1
                                  type: string
                                  description: The held-out tasks. Defaults to the validation or test split in `path`. If
                                    there is none, up to a fifth of the training tasks are held out.
                              required:
                              - path
                              type: object
                            actionField:
                              minLength: 1
                              type: string
                              description: The field of the action that receives the reply as text. It is found automatically
                                if it is the only field.
                            actionFormat:
                              enum:
                              - json
                              - tools
                              type: string
                              description: Whether the model writes an action as a JSON object, or calls the server's MCP
                                tools. By default the server's schema of actions decides.
                            actionPattern:
                              minLength: 1
                              type: string
                              description: A regular expression that finds the action in a reply, such as `<answer>(.*?)</answer>`.
                                The first group of its last match is used. A reply without a match is an invalid action.
                            observationTemplate:
                              minLength: 1
                              type: string
                              description: A Jinja template that turns an observation's fields into the text that the model
                                reads, as in {{ prompt }}. By default every field that is not empty is shown.
                            invalidActionReward:
                              type: number
                              description: The reward of a turn whose action cannot be read, or is rejected by the server.
                                Defaults to 0, or to the lowest reward of any turn in the group if that is lower.
                          required:
                          - image
                          type: object
                          x-kubernetes-validations:
                          - rule: '!has(self.actionField) || !has(self.actionFormat)'
                            message: actionField makes the reply plain text, so it excludes actionFormat
                        config:
                          description: Keyword arguments for the environment. Relative paths among them are resolved from
                            the manifest's folder. With `openenv`, they are arguments for the server's `reset`, and are sent
                            as they are.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxTurns:
                          description: The maximum number of replies in an episode.
                          maximum: 10000
                          minimum: 1
                          type: integer
                          default: 10
                        systemPrompt:
                          minLength: 1
                          type: string
                          description: A system message that precedes the first observation.
                        onError:
                          type: number
                          description: The reward to give if an environment step raises, hangs or crashes, which also ends
                            the episode. If this is not set, such an episode is a fault.
                        concurrency:
                          description: The maximum number of episodes that one rollout worker runs at a time. Each episode
                            has its own process and environment instance. With `sandbox` or `openenv`, `spec.sandboxes.max`
                            is the limit instead.
                          maximum: 512
                          minimum: 1
                          type: integer
                          default: 64
                        sandbox:
                          description: Runs your class in a sandbox, which can have its own container image. Every episode
                            gets a fresh one. With `openenv`, it holds the settings of the server's sandbox.
                          properties:
                            resources:
                              description: The compute resources of each sandbox. The limits default to what the task asks
                                for, or else to 1 CPU, 2Gi of memory and 10Gi of disk. A limit above the Helm chart's `sandboxPolicy.maxResources`
                                is refused.
                              properties:
                                requests:
                                  description: The resources that each pod reserves, as in a container spec.
                                  type: object
                                  additionalProperties:
                                    minimum: 0
                                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                                    anyOf:
                                    - type: integer
                                    - type: string
                                    x-kubernetes-int-or-string: true
                                limits:
                                  description: The maximum resources that each pod may use, as in a container spec.
                                  type: object
                                  additionalProperties:
                                    minimum: 0
                                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                                    anyOf:
                                    - type: integer
                                    - type: string
                                    x-kubernetes-int-or-string: true
                              type: object
                              x-kubernetes-validations:
                              - rule: '!(has(self.requests) && ''nvidia.com/gpu'' in self.requests) && !(has(self.limits)
                                  && ''nvidia.com/gpu'' in self.limits)'
                                message: 'request GPUs with the field gpus: GPUs in resources would be reserved but not used'
                            runAsUser:
                              description: The user ID that runs commands in the sandbox. 0 is root, which on a cluster needs
                                `sandboxPolicy.allowRoot` in the Helm chart.
                              maximum: 2147483647
                              minimum: 0
                              type: integer
                              default: 1000
                            runtimeClassName:
                              maxLength: 253
                              pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                              type: string
                              description: The RuntimeClass of the sandbox's pod, such as one for gVisor or Kata.
                            pod:
                              description: Scheduling and image pull settings of the sandbox's pod.
                              properties:
                                imagePullSecrets:
                                  description: Secrets for pulling the sandbox's images, as in a Pod spec. Those in `spec.pod.imagePullSecrets`
                                    are used too.
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  type: array
                                nodeSelector:
                                  description: Labels that the sandbox's node must have, as in a Pod spec.
                                  type: object
                                  additionalProperties:
                                    type: string
                                tolerations:
                                  description: Tolerations of the sandbox's pod, as in a Pod spec.
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  type: array
                              type: object
                            image:
                              maxLength: 512
                              pattern: ^[A-Za-z0-9][-_.:/@A-Za-z0-9]*$
                              type: string
                              description: The sandbox's container image, which must have python3. Defaults to the Helm chart's
                                `sandboxPolicy.helper` image, which is normally the operator's and not the training image.
                                In a local run it defaults to this machine's files.
                          type: object
                      type: object
                      x-kubernetes-validations:
                      - rule: '!has(self.sandbox) || !has(self.id)'
                        message: sandbox applies only to a class of your own, or to openenv
                      - rule: '!has(self.openenv) || !has(self.sandbox) || !has(self.sandbox.image)'
                        message: the image of an OpenEnv server is openenv.image, not sandbox.image
                      - rule: '[has(self.id), has(self.class), has(self.openenv)].exists_one(given, given)'
                        message: a text environment takes exactly one of id, class and openenv
                    agent:
                      description: An environment whose tasks are solved by running commands in a sandbox, and are scored
                        by tests in a sandbox.
                      properties:
                        tasks:
                          description: The tasks that the agent is to solve, and the tests that score its work.
                          properties:
                            path:
                              description: 'The training tasks: the folder of one Harbor task, a folder of such tasks, or
                                a dataset with rows of SWE-bench, SWE-smith or ROLL.'
                              minLength: 1
                              type: string
                            evalPath:
                              minLength: 1
                              type: string
                              description: The held-out tasks, in the same format as `path`. By default, up to a fifth of
                                the tasks in `path` are held out.
                            tests:
                              minLength: 1
                              type: string
                              description: For rows in ROLL's format, a folder that has a subfolder of tests for each row's
                                `task_name`.
                            image:
                              maxLength: 512
                              pattern: ^[A-Za-z0-9][-_.:/@A-Za-z0-9]*$
                              type: string
                              description: The container image for tasks that do not specify one. Defaults to the Helm chart's
                                `sandboxPolicy.helper` image, which is normally the operator's and not the training image.
                                In a local run it defaults to this machine's files.
                            skipInvalid:
                              type: boolean
                              description: Whether tasks that cannot run are left out and listed. By default any such task
                                refuses the job.
                            gitHistory:
                              enum:
                              - hide
                              - keep
                              type: string
                              description: Whether the agent sees the history of the tasks' git repositories, where it might
                                find the fix. By default only a Harbor task that is about git keeps it.
                          required:
                          - path
                          type: object
                        command:
                          description: The agent's command line. {prompt} is replaced with the task's prompt, and {promptFile}
                            with the path of a file that holds it. {mcpConfig} is replaced with the configuration of the task's
                            MCP servers. Defaults to the built-in shell agent.
                          items:
                            type: string
                          maxItems: 256
                          type: array
                        image:
                          maxLength: 512
                          pattern: ^[A-Za-z0-9][-_.:/@A-Za-z0-9]*$
                          type: string
                          description: A container image whose /agent folder is added to each of this environment's sandboxes,
                            with /agent/bin on the PATH. It supplies the agent's program, and does not replace the task's
                            image.
                        env:
                          description: Environment variables for every command in the sandbox. In PATH, $PATH stands for the
                            image's own.
                          type: object
                          additionalProperties:
                            type: string
                        setup:
                          description: Commands that run in the sandbox before the agent starts, in order.
                          items:
                            description: A command that prepares the sandbox before the agent starts.
                            properties:
                              command:
                                description: The command line, which the image's shell runs. If it fails, the episode is a
                                  fault.
                                minLength: 1
                                type: string
                              timeout:
                                description: The time limit for the command.
                                maxLength: 32
                                pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                                type: string
                                default: 10m
                            required:
                            - command
                            type: object
                          maxItems: 32
                          type: array
                        maxTurns:
                          description: The maximum number of calls to the model in an episode. In a Harbor task with several
                            [[steps]], it applies to each of them.
                          maximum: 10000
                          minimum: 1
                          type: integer
                          default: 50
                        timeout:
                          maxLength: 32
                          pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                          type: string
                          description: The time limit for the agent, not counting the time that it waits for the model. In
                            a Harbor task with several [[steps]], it applies to each of them. Defaults to the task's limit,
                            or else 30m.
                        systemPrompt:
                          minLength: 1
                          type: string
                          description: A system message that replaces the built-in agent's default one.
                        gateway:
                          description: Settings of the endpoint at which `command` calls the model.
                          properties:
                            trainSideCalls:
                              description: Whether side calls, such as one for a session's title, are trained on. A side call
                                offers no tools to act with although the agent's other calls do, and its reply takes no part
                                in their conversations.
                              type: boolean
                              default: false
                            untrainedModels:
                              description: Model names for calls that the policy answers, but is never trained on. Give the
                                agent such a name as the model for its summaries, say.
                              items:
                                minLength: 1
                                type: string
                              maxItems: 32
                              type: array
                          type: object
                        verifier:
                          description: Settings for running the tests.
                          properties:
                            timeout:
                              maxLength: 32
                              pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                              type: string
                              description: The time limit for the tests, past which they get the lowest reward. Defaults to
                                the task's, or else 10m.
                            reward:
                              description: The reward's range, which defaults to 0 to 1, and which number of reward.json it
                                is.
                              properties:
                                name:
                                  minLength: 1
                                  type: string
                                  description: The number in reward.json that is the reward.
                                weights:
                                  description: The weight of each number in reward.json, for a reward that is their weighted
                                    sum.
                                  type: object
                                  additionalProperties:
                                    type: number
                                outOf:
                                  minLength: 1
                                  type: string
                                  description: The number in reward.json by which the reward is divided, such as the total
                                    number of tests.
                                min:
                                  type: number
                                  description: The lowest reward, which an episode also gets if its tests hang or its reward
                                    is forged. Defaults to 0.
                                max:
                                  type: number
                                  description: The highest reward, which counts as a success. Defaults to 1, but with `name`
                                    or `weights` and no `outOf` there is no default, and then no episode counts as a success
                                    or a failure.
                              type: object
                              x-kubernetes-validations:
                              - rule: '!has(self.name) || !has(self.weights) || size(self.weights) == 0'
                                message: give either name or weights
                              - rule: '!has(self.outOf) || has(self.name) || (has(self.weights) && size(self.weights) > 0)'
                                message: outOf needs name or weights
                              - rule: '(has(self.min) ? self.min : 0.0) < (has(self.max) ? self.max : 1.0)'
                                message: min must be below max, which default to 0 and 1
                            audit:
                              type: boolean
                              description: Whether some episodes are scored again in a fresh sandbox, for at most 5% more
                                sandbox time. Defaults to true.
                            keepProcesses:
                              type: boolean
                              description: Whether processes that the agent started, such as a server, keep running during
                                the tests. By default they do in a Harbor task. For a dataset's rows, true also runs the tests
                                in the agent's sandbox and not in a fresh one.
                            separate:
                              description: Whether the tests run in a fresh sandbox. It receives only what changed in /logs/artifacts,
                                and in `paths` and the task's artifacts, or in the working directory if there are neither.
                                A Harbor task can also ask for this itself.
                              type: boolean
                              default: false
                            paths:
                              description: The paths that are copied to a separate verifier, in addition to the task's artifacts.
                                If there are no paths and no artifacts, the working directory is copied.
                              items:
                                maxLength: 1024
                                pattern: ^/.+$
                                type: string
                              maxItems: 32
                              type: array
                          type: object
                          x-kubernetes-validations:
                          - rule: '!(self.separate && has(self.keepProcesses) && self.keepProcesses)'
                            message: 'a separate verifier cannot reach the agent''s processes: remove either keepProcesses
                              or separate'
                        sandbox:
                          description: The resource limits and network access of the agent's sandbox.
                          properties:
                            resources:
                              description: The compute resources of each sandbox. The limits default to what the task asks
                                for, or else to 1 CPU, 2Gi of memory and 10Gi of disk. A limit above the Helm chart's `sandboxPolicy.maxResources`
                                is refused.
                              properties:
                                requests:
                                  description: The resources that each pod reserves, as in a container spec.
                                  type: object
                                  additionalProperties:
                                    minimum: 0
                                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                                    anyOf:
                                    - type: integer
                                    - type: string
                                    x-kubernetes-int-or-string: true
                                limits:
                                  description: The maximum resources that each pod may use, as in a container spec.
                                  type: object
                                  additionalProperties:
                                    minimum: 0
                                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                                    anyOf:
                                    - type: integer
                                    - type: string
                                    x-kubernetes-int-or-string: true
                              type: object
                              x-kubernetes-validations:
                              - rule: '!(has(self.requests) && ''nvidia.com/gpu'' in self.requests) && !(has(self.limits)
                                  && ''nvidia.com/gpu'' in self.limits)'
                                message: 'request GPUs with the field gpus: GPUs in resources would be reserved but not used'
                            runAsUser:
                              description: The user ID that runs commands in the sandbox. 0 is root, which on a cluster needs
                                `sandboxPolicy.allowRoot` in the Helm chart.
                              maximum: 2147483647
                              minimum: 0
                              type: integer
                              default: 1000
                            runtimeClassName:
                              maxLength: 253
                              pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                              type: string
                              description: The RuntimeClass of the sandbox's pod, such as one for gVisor or Kata.
                            pod:
                              description: Scheduling and image pull settings of the sandbox's pod.
                              properties:
                                imagePullSecrets:
                                  description: Secrets for pulling the sandbox's images, as in a Pod spec. Those in `spec.pod.imagePullSecrets`
                                    are used too.
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  type: array
                                nodeSelector:
                                  description: Labels that the sandbox's node must have, as in a Pod spec.
                                  type: object
                                  additionalProperties:
                                    type: string
                                tolerations:
                                  description: Tolerations of the sandbox's pod, as in a Pod spec.
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  type: array
                              type: object
                            egress:
                              description: The sandbox's outbound network access. By default it has none. Any access needs
                                `sandboxPolicy.allowEgress` in the Helm chart, or `spec.sandboxes.allowUnisolated` in a local
                                run.
                              properties:
                                setup:
                                  description: Network access while the setup commands run. `none` blocks everything. `allowed`
                                    permits DNS and the destinations in `allow`. `internet` also permits every address outside
                                    the Helm chart's `sandboxPolicy.barred`, which by default lists the private ranges.
                                  enum: *id001
                                  type: string
                                  default: none
                                agent:
                                  description: Network access while the agent runs, with the same levels as `setup`. A Harbor
                                    task can turn it off. The agent needs no network access to call the model.
                                  enum: *id002
                                  type: string
                                  default: none
                                verifier:
                                  description: Network access while the tests run, with the same levels as `setup`. A Harbor
                                    task can turn it off.
                                  enum: *id003
                                  type: string
                                  default: none
                                allow:
                                  description: The destinations that the sandbox may connect to at the levels `allowed` and
                                    `internet`, such as a private package mirror.
                                  items:
                                    description: A network destination that a sandbox may connect to.
                                    properties:
                                      cidr:
                                        description: The range of IP addresses, in CIDR notation.
                                        maxLength: 43
                                        pattern: ^[0-9a-f.:]+/[0-9]{1,3}$
                                        type: string
                                      ports:
                                        description: The TCP ports that are allowed at these addresses. Defaults to all ports.
                                        items:
                                          maximum: 65535
                                          minimum: 1
                                          type: integer
                                        maxItems: 32
                                        type: array
                                    required: *id004
                                    type: object
                                  maxItems: 32
                                  type: array
                              type: object
                              x-kubernetes-validations:
                              - rule: 'has(self.allow) && size(self.allow) > 0 ? self.setup != ''none'' || self.agent != ''none''
                                  || self.verifier != ''none'' : self.setup != ''allowed'' && self.agent != ''allowed'' &&
                                  self.verifier != ''allowed'''
                                message: the level allowed needs a list of destinations in allow, and allow needs a phase
                                  that is set to allowed or internet
                          type: object
                      required:
                      - tasks
                      type: object
                      x-kubernetes-validations:
                      - rule: '!has(self.systemPrompt) || !has(self.command) || size(self.command) == 0'
                        message: 'systemPrompt applies only to the built-in agent: remove either systemPrompt or command'
                    episodes:
                      description: For sft, the successful episodes of another run as conversations to train on, which is
                        rejection sampling.
                      properties:
                        job:
                          maxLength: 253
                          pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                          type: string
                          description: The name of an RLJob in the same namespace, or the name or ID of a stored run that
                            `rljob runs` lists. The job waits until that one has ended or is suspended.
                        path:
                          maxLength: 4096
                          minLength: 1
                          type: string
                          description: A run folder, as a path, pvc://CLAIM/PATH or s3://BUCKET/PATH.
                        environment:
                          maxLength: 63
                          minLength: 1
                          type: string
                          description: The environment of that run whose episodes are used. By default those of all its environments
                            are.
                        minReward:
                          type: number
                          description: The lowest reward of an episode that is used. If this is set, it decides instead of
                            the episode's success.
                        maxPerTask:
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                          description: The maximum number of episodes of one task. Those with the highest rewards are used.
                            By default there is no limit, so that easy tasks get more weight.
                      type: object
                      x-kubernetes-validations:
                      - rule: has(self.job) != has(self.path)
                        message: episodes takes exactly one of job and path
                    gymnasium:
                      description: An environment with the Gymnasium interface. It trains a policy network instead of a language
                        model.
                      properties:
                        id:
                          minLength: 1
                          type: string
                          description: The ID of a registered environment, such as CartPole-v1. With the form module:ID, the
                            module is imported first.
                        class:
                          maxLength: 253
                          pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                          type: string
                          description: Your own environment class, or a function that creates an environment, as module:attribute.
                        config:
                          description: Keyword arguments for the environment. An environment written for RLlib receives them
                            as a single dict.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxTurns:
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                          description: The number of environment steps after which an episode is truncated. Defaults to the
                            environment's registered limit, or else 10,000.
                        concurrency:
                          maximum: 4096
                          minimum: 1
                          type: integer
                          description: The number of environment instances in each rollout worker. Defaults to one for every
                            256 transitions that the worker collects in a training step, up to 64.
                      type: object
                      x-kubernetes-validations:
                      - rule: has(self.id) != has(self.class)
                        message: an environment takes exactly one of id and class
                    pettingzoo:
                      description: A multi-agent environment with PettingZoo's parallel interface or RLlib's multi-agent interface.
                      properties:
                        id:
                          minLength: 1
                          type: string
                          description: The name of a module that has a `parallel_env` function, such as pettingzoo.butterfly.pistonball_v6.
                        class:
                          maxLength: 253
                          pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                          type: string
                          description: Your own environment class, or a function that creates an environment, as module:attribute.
                        config:
                          description: Keyword arguments for the environment. An environment written for RLlib receives them
                            as a single dict.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxTurns:
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                          description: The number of environment steps after which an episode is truncated. Defaults to the
                            environment's registered limit, or else 10,000.
                        concurrency:
                          maximum: 4096
                          minimum: 1
                          type: integer
                          description: The number of environment instances in each rollout worker. Defaults to one for every
                            256 transitions that the worker collects in a training step, up to 64.
                        policies:
                          description: Whether agents with the same observation and action spaces share one network, or each
                            agent has its own.
                          enum:
                          - shared
                          - separate
                          type: string
                          default: shared
                      type: object
                      x-kubernetes-validations:
                      - rule: has(self.id) != has(self.class)
                        message: an environment takes exactly one of id and class
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - rule: '[has(self.dataset), has(self.text), has(self.agent), has(self.episodes), has(self.gymnasium), has(self.pettingzoo)].exists_one(given,
                      given)'
                    message: an environment takes exactly one of dataset, text, agent, episodes, gymnasium and pettingzoo
                  - rule: '!has(self.evaluation) || !(has(self.gymnasium) || has(self.pettingzoo))'
                    message: an environment's evaluation applies only to a language model
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.hasValue()] == [oldSelf.?dataset.hasValue()]
                    message: 'spec.environments[].dataset cannot be edited: revert the edit, or create a job with a new name.
                      With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?subset] == [oldSelf.?dataset.?subset]
                    message: 'spec.environments[].dataset.subset cannot be edited: revert the edit, or create a job with a
                      new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?encoding] == [oldSelf.?dataset.?encoding]
                    message: 'spec.environments[].dataset.encoding cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?promptColumn] == [oldSelf.?dataset.?promptColumn]
                    message: 'spec.environments[].dataset.promptColumn cannot be edited: revert the edit, or create a job
                      with a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?answerColumn] == [oldSelf.?dataset.?answerColumn]
                    message: 'spec.environments[].dataset.answerColumn cannot be edited: revert the edit, or create a job
                      with a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?completionColumn] == [oldSelf.?dataset.?completionColumn]
                    message: 'spec.environments[].dataset.completionColumn cannot be edited: revert the edit, or create a
                      job with a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?imageColumn] == [oldSelf.?dataset.?imageColumn]
                    message: 'spec.environments[].dataset.imageColumn cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?ignoreColumns] == [oldSelf.?dataset.?ignoreColumns]
                    message: 'spec.environments[].dataset.ignoreColumns cannot be edited: revert the edit, or create a job
                      with a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?promptTemplate] == [oldSelf.?dataset.?promptTemplate]
                    message: 'spec.environments[].dataset.promptTemplate cannot be edited: revert the edit, or create a job
                      with a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?systemPrompt] == [oldSelf.?dataset.?systemPrompt]
                    message: 'spec.environments[].dataset.systemPrompt cannot be edited: revert the edit, or create a job
                      with a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?examples] == [oldSelf.?dataset.?examples]
                    message: 'spec.environments[].dataset.examples cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || ([self.?dataset.?rewards.hasValue()] == [oldSelf.?dataset.?rewards.hasValue()]
                      && (!self.?dataset.?rewards.hasValue() || ([self.dataset.rewards.map(item, item.?name)] == [oldSelf.dataset.rewards.map(item,
                      item.?name)] && [self.dataset.rewards.map(item, item.?function)] == [oldSelf.dataset.rewards.map(item,
                      item.?function)] && [self.dataset.rewards.map(item, item.?model)] == [oldSelf.dataset.rewards.map(item,
                      item.?model)] && [self.dataset.rewards.map(item, item.?label)] == [oldSelf.dataset.rewards.map(item,
                      item.?label)] && [self.dataset.rewards.map(item, item.?success)] == [oldSelf.dataset.rewards.map(item,
                      item.?success)] && [self.dataset.rewards.map(item, item.?weight)] == [oldSelf.dataset.rewards.map(item,
                      item.?weight)] && [self.dataset.rewards.map(item, item.?config)] == [oldSelf.dataset.rewards.map(item,
                      item.?config)] && [self.dataset.rewards.map(item, item.?batch)] == [oldSelf.dataset.rewards.map(item,
                      item.?batch)] && [self.dataset.rewards.map(item, item.?onError)] == [oldSelf.dataset.rewards.map(item,
                      item.?onError)])))
                    message: 'spec.environments[].dataset.rewards cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?tools] == [oldSelf.?dataset.?tools]
                    message: 'spec.environments[].dataset.tools cannot be edited: revert the edit, or create a job with a
                      new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?maxTurns] == [oldSelf.?dataset.?maxTurns]
                    message: 'spec.environments[].dataset.maxTurns cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?sandbox] == [oldSelf.?dataset.?sandbox]
                    message: 'spec.environments[].dataset.sandbox cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.hasValue()] == [oldSelf.?text.hasValue()]
                    message: 'spec.environments[].text cannot be edited: revert the edit, or create a job with a new name.
                      With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?id] == [oldSelf.?text.?id]
                    message: 'spec.environments[].text.id cannot be edited: revert the edit, or create a job with a new name.
                      With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?class] == [oldSelf.?text.?class]
                    message: 'spec.environments[].text.class cannot be edited: revert the edit, or create a job with a new
                      name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?openenv.hasValue()] == [oldSelf.?text.?openenv.hasValue()]
                    message: 'spec.environments[].text.openenv cannot be edited: revert the edit, or create a job with a new
                      name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?openenv.?image] == [oldSelf.?text.?openenv.?image]
                    message: 'spec.environments[].text.openenv.image cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?openenv.?command] == [oldSelf.?text.?openenv.?command]
                    message: 'spec.environments[].text.openenv.command cannot be edited: revert the edit, or create a job
                      with a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?openenv.?env] == [oldSelf.?text.?openenv.?env]
                    message: 'spec.environments[].text.openenv.env cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?openenv.?port.orValue(8000)] == [oldSelf.?text.?openenv.?port.orValue(8000)]
                    message: 'spec.environments[].text.openenv.port cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?openenv.?tasks.hasValue()] == [oldSelf.?text.?openenv.?tasks.hasValue()]
                    message: 'spec.environments[].text.openenv.tasks cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?openenv.?actionField] == [oldSelf.?text.?openenv.?actionField]
                    message: 'spec.environments[].text.openenv.actionField cannot be edited: revert the edit, or create a
                      job with a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?openenv.?actionFormat] == [oldSelf.?text.?openenv.?actionFormat]
                    message: 'spec.environments[].text.openenv.actionFormat cannot be edited: revert the edit, or create a
                      job with a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?openenv.?actionPattern] == [oldSelf.?text.?openenv.?actionPattern]
                    message: 'spec.environments[].text.openenv.actionPattern cannot be edited: revert the edit, or create
                      a job with a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?openenv.?observationTemplate] == [oldSelf.?text.?openenv.?observationTemplate]
                    message: 'spec.environments[].text.openenv.observationTemplate cannot be edited: revert the edit, or create
                      a job with a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?openenv.?invalidActionReward] == [oldSelf.?text.?openenv.?invalidActionReward]
                    message: 'spec.environments[].text.openenv.invalidActionReward cannot be edited: revert the edit, or create
                      a job with a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?config] == [oldSelf.?text.?config]
                    message: 'spec.environments[].text.config cannot be edited: revert the edit, or create a job with a new
                      name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?maxTurns.orValue(10)] == [oldSelf.?text.?maxTurns.orValue(10)]
                    message: 'spec.environments[].text.maxTurns cannot be edited: revert the edit, or create a job with a
                      new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?systemPrompt] == [oldSelf.?text.?systemPrompt]
                    message: 'spec.environments[].text.systemPrompt cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?onError] == [oldSelf.?text.?onError]
                    message: 'spec.environments[].text.onError cannot be edited: revert the edit, or create a job with a new
                      name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?sandbox] == [oldSelf.?text.?sandbox]
                    message: 'spec.environments[].text.sandbox cannot be edited: revert the edit, or create a job with a new
                      name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.hasValue()] == [oldSelf.?agent.hasValue()]
                    message: 'spec.environments[].agent cannot be edited: revert the edit, or create a job with a new name.
                      With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?tasks.hasValue()] == [oldSelf.?agent.?tasks.hasValue()]
                    message: 'spec.environments[].agent.tasks cannot be edited: revert the edit, or create a job with a new
                      name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?tasks.?image] == [oldSelf.?agent.?tasks.?image]
                    message: 'spec.environments[].agent.tasks.image cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?tasks.?skipInvalid] == [oldSelf.?agent.?tasks.?skipInvalid]
                    message: 'spec.environments[].agent.tasks.skipInvalid cannot be edited: revert the edit, or create a job
                      with a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?tasks.?gitHistory] == [oldSelf.?agent.?tasks.?gitHistory]
                    message: 'spec.environments[].agent.tasks.gitHistory cannot be edited: revert the edit, or create a job
                      with a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?command] == [oldSelf.?agent.?command]
                    message: 'spec.environments[].agent.command cannot be edited: revert the edit, or create a job with a
                      new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?image] == [oldSelf.?agent.?image]
                    message: 'spec.environments[].agent.image cannot be edited: revert the edit, or create a job with a new
                      name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?env] == [oldSelf.?agent.?env]
                    message: 'spec.environments[].agent.env cannot be edited: revert the edit, or create a job with a new
                      name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || ([self.?agent.?setup.hasValue()] == [oldSelf.?agent.?setup.hasValue()]
                      && (!self.?agent.?setup.hasValue() || ([self.agent.setup.map(item, item.?command)] == [oldSelf.agent.setup.map(item,
                      item.?command)])))
                    message: 'spec.environments[].agent.setup cannot be edited: revert the edit, or create a job with a new
                      name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?maxTurns.orValue(50)] == [oldSelf.?agent.?maxTurns.orValue(50)]
                    message: 'spec.environments[].agent.maxTurns cannot be edited: revert the edit, or create a job with a
                      new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?systemPrompt] == [oldSelf.?agent.?systemPrompt]
                    message: 'spec.environments[].agent.systemPrompt cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?gateway] == [oldSelf.?agent.?gateway]
                    message: 'spec.environments[].agent.gateway cannot be edited: revert the edit, or create a job with a
                      new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?verifier.hasValue()] == [oldSelf.?agent.?verifier.hasValue()]
                    message: 'spec.environments[].agent.verifier cannot be edited: revert the edit, or create a job with a
                      new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?verifier.?separate.orValue(false)] == [oldSelf.?agent.?verifier.?separate.orValue(false)]
                    message: 'spec.environments[].agent.verifier.separate cannot be edited: revert the edit, or create a job
                      with a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?verifier.?paths] == [oldSelf.?agent.?verifier.?paths]
                    message: 'spec.environments[].agent.verifier.paths cannot be edited: revert the edit, or create a job
                      with a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?sandbox] == [oldSelf.?agent.?sandbox]
                    message: 'spec.environments[].agent.sandbox cannot be edited: revert the edit, or create a job with a
                      new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?episodes] == [oldSelf.?episodes]
                    message: 'spec.environments[].episodes cannot be edited: revert the edit, or create a job with a new name.
                      With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?gymnasium.hasValue()] == [oldSelf.?gymnasium.hasValue()]
                    message: 'spec.environments[].gymnasium cannot be edited: revert the edit, or create a job with a new
                      name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?gymnasium.?id] == [oldSelf.?gymnasium.?id]
                    message: 'spec.environments[].gymnasium.id cannot be edited: revert the edit, or create a job with a new
                      name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?gymnasium.?class] == [oldSelf.?gymnasium.?class]
                    message: 'spec.environments[].gymnasium.class cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?gymnasium.?config] == [oldSelf.?gymnasium.?config]
                    message: 'spec.environments[].gymnasium.config cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?gymnasium.?maxTurns] == [oldSelf.?gymnasium.?maxTurns]
                    message: 'spec.environments[].gymnasium.maxTurns cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?pettingzoo.hasValue()] == [oldSelf.?pettingzoo.hasValue()]
                    message: 'spec.environments[].pettingzoo cannot be edited: revert the edit, or create a job with a new
                      name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?pettingzoo.?id] == [oldSelf.?pettingzoo.?id]
                    message: 'spec.environments[].pettingzoo.id cannot be edited: revert the edit, or create a job with a
                      new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?pettingzoo.?class] == [oldSelf.?pettingzoo.?class]
                    message: 'spec.environments[].pettingzoo.class cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?pettingzoo.?config] == [oldSelf.?pettingzoo.?config]
                    message: 'spec.environments[].pettingzoo.config cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?pettingzoo.?maxTurns] == [oldSelf.?pettingzoo.?maxTurns]
                    message: 'spec.environments[].pettingzoo.maxTurns cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?pettingzoo.?policies.orValue("shared")] == [oldSelf.?pettingzoo.?policies.orValue("shared")]
                    message: 'spec.environments[].pettingzoo.policies cannot be edited: revert the edit, or create a job with
                      a new name. With spec.from, it can start from this job''s checkpoint'
                maxItems: 64
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              model:
                description: The language model to train. Required for dataset, text and agent environments, unless it is
                  inherited through `from`.
                properties:
                  name:
                    description: A Hugging Face Hub ID or a folder. The model must have safetensors weights.
                    minLength: 1
                    type: string
                  revision:
                    minLength: 1
                    type: string
                    description: A branch, tag or commit on the Hub. It is resolved when the run starts, and the run stays
                      on that commit.
                  maxLength:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'The maximum number of tokens in a conversation: the prompt, and all replies and observations.
                      A dataset or agent task is left out if its prompt leaves no room for `sampling.maxNewTokens`. Defaults
                      to the model''s context length, up to 8192, and up to the length at which a model with LongRoPE changes
                      its table.'
                  lora:
                    description: Trains a low-rank adapter (LoRA) and keeps the model's own weights frozen. A critic gets
                      its own adapter.
                    properties:
                      rank:
                        description: The adapter's rank.
                        maximum: 512
                        minimum: 1
                        type: integer
                        default: 16
                      alpha:
                        description: The adapter's scaling parameter. Its output is multiplied by alpha / rank.
                        minimum: 1
                        type: integer
                        default: 32
                      targetModules:
                        description: The linear layers to adapt, such as q_proj. Defaults to all linear layers of the language
                          model except the output head, or to those that `adapter` has.
                        items:
                          minLength: 1
                          type: string
                        maxItems: 64
                        type: array
                      adapter:
                        minLength: 1
                        type: string
                        description: A Hugging Face Hub ID or a folder with a LoRA adapter in peft's format, to train further
                          instead of a new one. It decides `rank` and `alpha`.
                      merge:
                        description: Whether to export the whole model with the adapter merged into it, instead of the adapter
                          alone.
                        type: boolean
                        default: false
                    type: object
                  configOverrides:
                    type: object
                    description: Changes to the model's config.json, such as `rope_scaling`, for the trainer, the engines
                      and the export.
                    x-kubernetes-preserve-unknown-fields: true
                  chatTemplate:
                    minLength: 1
                    type: string
                    description: A Jinja chat template that replaces the tokenizer's.
                  chatTemplateArgs:
                    description: Variables for the chat template, such as enable_thinking. The template must read each of
                      them.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  toolParser:
                    maxLength: 253
                    pattern: ^[A-Za-z_][A-Za-z0-9_.-]*(:[A-Za-z_][A-Za-z0-9_.]*)?$
                    type: string
                    description: 'The parser for the model''s tool calls: one of vLLM''s, such as `hermes` or `qwen3_coder`,
                      or your own, as module:attribute. By default it is the one that reads calls as the chat template writes
                      them.'
                  trustRemoteCode:
                    description: Whether to run Python code that is distributed with the model.
                    type: boolean
                    default: false
                  readsImages:
                    type: boolean
                    description: Whether to load the model's vision tower, so that prompts can have images. By default it
                      is loaded if the data has an image, or if a tool, an agent or an environment of your own could bring
                      one. Set it to false to save that memory.
                  trainTower:
                    type: boolean
                    description: Whether to train the vision tower and its projector too. By default they are frozen.
                  processorOverrides:
                    type: object
                    description: Changes to the settings of the model's image processor, such as `size`, which bounds the
                      tokens of an image. They apply to the trainer, the engines and the export.
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - name
                type: object
                x-kubernetes-validations:
                - rule: '!has(self.lora) || !has(self.trainTower) || !self.trainTower'
                  message: 'LoRA does not adapt the vision tower: remove trainTower, or lora'
                - rule: '!has(self.readsImages) || self.readsImages || (!has(self.processorOverrides) && (!has(self.trainTower)
                    || !self.trainTower))'
                  message: 'trainTower and processorOverrides need images: remove them, or readsImages'
              rewardModels:
                items:
                  description: A sequence classifier or a judge that the job hosts in pods of its own.
                  properties:
                    name:
                      description: A Hugging Face Hub ID or a folder. The model must have safetensors weights.
                      minLength: 1
                      type: string
                    revision:
                      minLength: 1
                      type: string
                      description: A branch, tag or commit on the Hub. It is resolved when the run starts, and the run stays
                        on that commit.
                    trustRemoteCode:
                      description: Whether to run Python code that is distributed with the model.
                      type: boolean
                      default: false
                    resources:
                      description: The CPU, memory and other resources of each pod.
                      properties:
                        requests:
                          description: The resources that each pod reserves, as in a container spec.
                          type: object
                          additionalProperties:
                            minimum: 0
                            pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                            anyOf:
                            - type: integer
                            - type: string
                            x-kubernetes-int-or-string: true
                        limits:
                          description: The maximum resources that each pod may use, as in a container spec.
                          type: object
                          additionalProperties:
                            minimum: 0
                            pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                            anyOf:
                            - type: integer
                            - type: string
                            x-kubernetes-int-or-string: true
                      type: object
                      x-kubernetes-validations:
                      - rule: '!(has(self.requests) && ''nvidia.com/gpu'' in self.requests) && !(has(self.limits) && ''nvidia.com/gpu''
                          in self.limits)'
                        message: 'request GPUs with the field gpus: GPUs in resources would be reserved but not used'
                    pod:
                      description: Settings for these pods, which are merged over `spec.pod`.
                      properties:
                        image:
                          minLength: 1
                          type: string
                          description: The container image, which must have rljob installed. Defaults to the image set in
                            the Helm chart.
                        imagePullSecrets:
                          description: Secrets for pulling the image, as in a Pod spec.
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        env:
                          description: Environment variables, as in a container spec.
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        envFrom:
                          description: ConfigMaps and Secrets to read environment variables from, as in a container spec.
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        volumes:
                          description: Additional volumes, as in a Pod spec.
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        volumeMounts:
                          description: Additional volume mounts, as in a container spec.
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        nodeSelector:
                          description: Labels that the pod's node must have, as in a Pod spec.
                          type: object
                          additionalProperties:
                            type: string
                        tolerations:
                          description: The pod's tolerations, as in a Pod spec.
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        serviceAccountName:
                          maxLength: 253
                          pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                          type: string
                          description: The pod's ServiceAccount, as in a Pod spec. Its Kubernetes API token is not mounted,
                            unless `template` sets automountServiceAccountToken.
                        template:
                          description: A pod template for all other settings, which is merged over the fields above. The job's
                            container is named `main`. It cannot change a pod's name, namespace, owners or restartPolicy,
                            or the operator's rljob.dev labels.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      type: object
                    replicas:
                      description: The number of pods. A local run starts the processes that these pods would run.
                      maximum: 4096
                      minimum: 1
                      type: integer
                      default: 1
                    gpus:
                      description: The number of GPUs in each pod.
                      maximum: 128
                      minimum: 0
                      type: integer
                      default: 0
                    engine:
                      enum:
                      - vllm
                      - transformers
                      type: string
                      description: The inference engine. Defaults to `vllm` where vLLM can run, and otherwise to `transformers`.
                        A classifier always runs in transformers.
                    tensorParallel:
                      description: The number of GPUs that each copy of the model is sharded across. Above 1 it needs vLLM.
                      maximum: 128
                      minimum: 1
                      type: integer
                      default: 1
                    gpuMemoryUtilization:
                      exclusiveMinimum: true
                      maximum: 1
                      type: number
                      description: The fraction of each GPU's memory that vLLM uses. Defaults to 0.85.
                      minimum: 0
                    engineArgs:
                      type: object
                      description: Additional arguments for the vLLM engine, as in `spec.inference.engineArgs`.
                      x-kubernetes-preserve-unknown-fields: true
                    id:
                      description: The name by which a reward's `model` refers to this model.
                      maxLength: 24
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    maxLength:
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                      description: The maximum number of tokens that the model reads at once, including a judge's verdict.
                        Defaults to the model's context length, up to 2048 more than twice `spec.model.maxLength`.
                  required:
                  - name
                  - id
                  type: object
                  x-kubernetes-validations:
                  - rule: self.tensorParallel <= 1 || (self.gpus > 0 && self.gpus % self.tensorParallel == 0)
                    message: tensorParallel must divide gpus, as an engine's GPUs are all in one pod
                  - rule: '!has(self.gpuMemoryUtilization) || self.gpus > 0'
                    message: gpuMemoryUtilization applies only with gpus
                  - rule: '!has(self.engine) || self.engine == ''vllm'' || (self.tensorParallel == 1 && !has(self.gpuMemoryUtilization)
                      && !has(self.engineArgs))'
                    message: tensorParallel, gpuMemoryUtilization and engineArgs apply only to the vllm engine
                maxItems: 4
                minItems: 1
                type: array
                description: Sequence classifiers and judges that the job hosts, each in pods of its own. Rewards refer to
                  them by `id`.
              network:
                description: For Gymnasium and PettingZoo, the policy network, which replaces `model`. By default it is derived
                  from the observation and action spaces.
                properties:
                  hidden:
                    description: The widths of the hidden layers that follow the feature extractor, in both the policy and
                      the critic. Defaults to [64, 64].
                    items:
                      maximum: 65536
                      minimum: 1
                      type: integer
                    maxItems: 32
                    type: array
                  activation:
                    description: The activation function after each hidden layer.
                    enum:
                    - tanh
                    - relu
                    type: string
                    default: tanh
                  normalizeObservations:
                    description: Whether observations other than images are standardised by their running mean and standard
                      deviation.
                    type: boolean
                    default: true
                  class:
                    maxLength: 253
                    pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                    type: string
                    description: 'Your own feature extractor, as module:attribute: an nn.Module that maps a batch of observations
                      to features. Its constructor receives the observation space.'
                  config:
                    description: Additional keyword arguments for `class`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                x-kubernetes-validations:
                - rule: '!has(self.config) || has(self.class)'
                  message: config applies only to a class
              algorithm:
                description: The learning algorithm and its hyperparameters.
                properties:
                  name:
                    description: The algorithm, which is a preset for `advantage` and `loss`. `sft` is supervised fine-tuning,
                      which trains on the data's own replies. `distill` learns from `spec.teacher`, and not from rewards.
                      Defaults to `grpo`, or `ppo` for Gymnasium and PettingZoo.
                    enum:
                    - grpo
                    - rloo
                    - gspo
                    - cispo
                    - stepReinforce
                    - reinforcePlusPlus
                    - ppo
                    - sft
                    - distill
                    type: string
                  learningRate:
                    exclusiveMinimum: true
                    type: number
                    description: The learning rate of the optimizer, which is AdamW. Defaults to 1e-6, or 1e-5 for sft, and
                      to ten times that with LoRA. For Gymnasium it defaults to 1e-3, or 3e-4 with image observations.
                    minimum: 0
                  weightDecay:
                    minimum: 0
                    type: number
                    description: AdamW's weight decay, applied to every trained parameter. Defaults to 0.
                  schedule:
                    description: The learning rate schedule.
                    properties:
                      name:
                        description: The shape of the schedule after the warm-up. The learning rate stays constant, or decays
                          to 0 by the end of the run. Defaults to `constant`.
                        enum:
                        - constant
                        - linear
                        - cosine
                        type: string
                      warmupSteps:
                        description: The number of training steps, not optimizer steps, over which the learning rate rises
                          from 0. Defaults to 0.
                        minimum: 0
                        type: integer
                    type: object
                  groupSize:
                    description: The number of episodes that are sampled for each task. Defaults to 8.
                    maximum: 4096
                    minimum: 1
                    type: integer
                  groupsPerStep:
                    description: The number of groups, and so of tasks, in one training step. For sft, the number of rows
                      of the data. Defaults to 16.
                    maximum: 65536
                    minimum: 1
                    type: integer
                  maxRefills:
                    description: The maximum number of extra groups that a step samples, to replace groups whose episodes
                      all succeed or all fail. If it is above 0, such groups are not trained on, as in DAPO's dynamic sampling.
                      Defaults to 0.
                    maximum: 1048576
                    minimum: 0
                    type: integer
                  epochs:
                    description: The number of times that each step trains on its episodes. It is not the number of passes
                      over the dataset. Defaults to 1. For Gymnasium it defaults to 10, or 4 with image observations.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  minibatches:
                    description: The number of parts into which a step's episodes are split, with one optimizer step for each
                      part in each of `epochs`. Defaults to 1. For Gymnasium it defaults to one for every 128 transitions,
                      up to 32.
                    maximum: 65536
                    minimum: 1
                    type: integer
                  transitionsPerStep:
                    maximum: 16777216
                    minimum: 2
                    type: integer
                    description: For Gymnasium, the number of environment steps in one training step, summed over all rollout
                      workers. Defaults to 2048.
                  normalizeRewards:
                    type: boolean
                    description: For Gymnasium, whether rewards are divided by the running standard deviation of the discounted
                      return. Defaults to true.
                  maxStaleness:
                    maximum: 64
                    minimum: 0
                    type: integer
                    description: The maximum number of steps by which sampling may run ahead of training. 0 makes training
                      synchronous. Defaults to 1 if `inference.gpus` is set, and otherwise to 0.
                  advantage:
                    description: Settings for computing advantages from rewards.
                    properties:
                      baseline:
                        enum:
                        - group
                        - leaveOneOut
                        - environment
                        - batch
                        - none
                        type: string
                        description: 'The episodes whose mean reward is subtracted from an episode''s reward: those of its
                          `group`, the others of its group (`leaveOneOut`), the step''s episodes of its `environment`, all
                          of the step''s episodes (`batch`), or `none`. Defaults to `group`, or `leaveOneOut` for rloo. Does
                          not apply to ppo or reinforcePlusPlus.'
                      divideByStd:
                        type: boolean
                        description: Whether to divide by the standard deviation of the rewards that the baseline is computed
                          from. Defaults to false.
                      gamma:
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        description: For ppo and reinforcePlusPlus, the discount factor from one token to the next. Defaults
                          to 1. For Gymnasium it discounts each environment step, and defaults to 0.99.
                        minimum: 0
                      turnGamma:
                        maximum: 1
                        minimum: 0
                        type: number
                        description: For ppo and stepReinforce, the discount factor from one turn to the next. Defaults to
                          0.95.
                      gaeLambda:
                        maximum: 1
                        minimum: 0
                        type: number
                        description: 'For ppo, the lambda of generalized advantage estimation (GAE): 1 relies on the observed
                          rewards, and 0 on the critic. Defaults to 1, or 0.95 for Gymnasium.'
                      biLevel:
                        type: boolean
                        description: For ppo, whether GAE runs first across the last tokens of the turns, and then within
                          each turn. Defaults to false.
                      kl:
                        minimum: 0
                        type: number
                        description: For ppo and reinforcePlusPlus, the coefficient of a KL penalty in the reward. Each token's
                          reward is reduced by this value times the token's log-ratio to the reference model, as in `loss.kl`.
                          Defaults to 0.
                      whiten:
                        type: boolean
                        description: Whether to standardise the rewards' advantages over all tokens of the step. Defaults
                          to true only for ppo and reinforcePlusPlus.
                      teacherWeight:
                        exclusiveMinimum: true
                        type: number
                        description: The weight of `spec.teacher`. Each token's advantage is raised by this value times the
                          log-ratio of the teacher's probability to the policy's, after whitening. Defaults to 1 for distill.
                          With another algorithm, set it to add the teacher to the rewards.
                        minimum: 0
                      clip:
                        exclusiveMinimum: true
                        type: number
                        description: The maximum absolute value of an advantage, applied after whitening, and again after
                          the teacher's term.
                        minimum: 0
                      keepShare:
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        description: The fraction of each step's groups to train on. The groups whose rewards vary most are
                          kept. By default all groups are.
                        minimum: 0
                      function:
                        maxLength: 253
                        pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                        type: string
                        description: For grpo, gspo and cispo, your own function that computes a group's advantages from its
                          rewards, as module:attribute. It replaces `baseline` and `divideByStd`.
                      config:
                        description: Additional keyword arguments for `function`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    x-kubernetes-validations:
                    - rule: '!has(self.config) || has(self.function)'
                      message: config applies only to a function
                    - rule: '!has(self.function) || !(has(self.baseline) || has(self.divideByStd))'
                      message: 'a function takes the place of baseline and divideByStd: remove those'
                    - rule: '!has(self.divideByStd) || !self.divideByStd || !has(self.baseline) || self.baseline != ''none'''
                      message: divideByStd needs a baseline
                  loss:
                    description: Settings for computing the loss from advantages.
                    properties:
                      name:
                        enum:
                        - clip
                        - gspo
                        - cispo
                        type: string
                        description: The policy loss. Defaults to `clip`, which is PPO's objective, unless the algorithm is
                          gspo or cispo.
                      clipLow:
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        description: The probability ratio is clipped from below at 1 minus this value. Defaults to 0.2, or
                          0.0003 for gspo and 1 for cispo.
                        minimum: 0
                      clipHigh:
                        exclusiveMinimum: true
                        type: number
                        description: The probability ratio is clipped from above at 1 plus this value. Defaults to 0.28, or
                          0.0004 for gspo, 4 for cispo and 0.2 for Gymnasium.
                        minimum: 0
                      dualClip:
                        exclusiveMinimum: true
                        type: number
                        description: For the `clip` loss, the upper bound on the probability ratio of tokens with a negative
                          advantage.
                        minimum: 1
                      maxImportance:
                        minimum: 1
                        type: number
                        description: The upper bound on the importance weight. That weight is a token's probability in the
                          trainer at the start of the step, divided by its probability in the engine that sampled it. Defaults
                          to 2.
                      average:
                        enum:
                        - token
                        - episode
                        type: string
                        description: Whether each token or each episode has equal weight in an optimizer step. Defaults to
                          `token`, or `episode` for gspo.
                      maskTruncated:
                        type: boolean
                        description: Whether episodes in which a reply was cut off by a token limit are excluded from the
                          loss. Their rewards still count in the baseline. Defaults to false.
                      kl:
                        description: The coefficient of the KL divergence from the reference model. That is the untrained
                          `spec.model`, even in a job that starts from a checkpoint. If the job descends from an sft run through
                          `from`, it is that run's checkpoint. Defaults to 0.0.
                        minimum: 0
                        type: number
                      entropy:
                        description: The coefficient of the entropy bonus. Defaults to 0.0.
                        minimum: 0
                        type: number
                      function:
                        maxLength: 253
                        pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                        type: string
                        description: Your own function that computes each token's loss, as module:attribute. The `kl` and
                          `entropy` terms are added to its result.
                      config:
                        description: Additional keyword arguments for `function`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    x-kubernetes-validations:
                    - rule: '!has(self.config) || has(self.function)'
                      message: config applies only to a function
                    - rule: '!has(self.function) || !(has(self.name) || has(self.clipLow) || has(self.clipHigh) || has(self.dualClip)
                        || has(self.maxImportance))'
                      message: 'a function takes the place of name, clipLow, clipHigh, dualClip and maxImportance: remove
                        those'
                  critic:
                    description: For ppo, settings for training the critic, which is a copy of the model with a value head.
                    properties:
                      learningRate:
                        exclusiveMinimum: true
                        type: number
                        description: The critic's learning rate, which follows `algorithm.schedule`. Defaults to 1e-5, or
                          1e-4 with LoRA.
                        minimum: 0
                      clip:
                        exclusiveMinimum: true
                        type: number
                        description: 'The clip range of the value loss: how far a predicted value can move within one step
                          before its loss stops decreasing. By default the loss is not clipped.'
                        minimum: 0
                      warmupSteps:
                        description: The number of steps at the start of the run in which only the critic is trained. Defaults
                          to 0.
                        minimum: 0
                        type: integer
                    type: object
                type: object
                x-kubernetes-validations:
                - rule: '!has(self.groupSize) || self.groupSize > 1 || !((has(self.maxRefills) && self.maxRefills > 0) ||
                    (has(self.advantage) && has(self.advantage.keepShare)))'
                  message: maxRefills and advantage.keepShare compare the rewards within a group, so groupSize must be 2 or
                    more
                - rule: '!has(self.minibatches) || !has(self.transitionsPerStep) || 2 * self.minibatches <= self.transitionsPerStep'
                  message: each minibatch needs at least two transitions
                - rule: '!has(self.critic) || (has(self.name) ? self.name : ''grpo'') == ''ppo'''
                  message: critic applies only to ppo
                - rule: '!has(self.loss) || !has(self.loss.dualClip) || !((has(self.loss.name) ? self.loss.name : (has(self.name)
                    ? self.name : ''grpo'')) in [''gspo'', ''cispo''])'
                  message: loss.dualClip applies only to the clip loss
                - rule: '(has(self.name) ? self.name : ''grpo'') != ''distill'' || !(has(self.maxRefills) && self.maxRefills
                    > 0 || has(self.advantage) && (has(self.advantage.keepShare) || has(self.advantage.whiten)))'
                  message: distill does not learn from rewards, so maxRefills, advantage.keepShare and advantage.whiten do
                    not apply
                - rule: '!has(self.advantage) || !has(self.advantage.function) || (has(self.name) ? self.name : ''grpo'')
                    in [''grpo'', ''gspo'', ''cispo'']'
                  message: advantage.function applies only to grpo, gspo, cispo
                - rule: '!has(self.advantage) || !has(self.advantage.baseline) || (has(self.name) ? self.name : ''grpo'')
                    in [''grpo'', ''rloo'', ''gspo'', ''cispo'', ''stepReinforce'']'
                  message: advantage.baseline applies only to grpo, rloo, gspo, cispo, stepReinforce
                - rule: '!has(self.advantage) || !has(self.advantage.divideByStd) || (has(self.name) ? self.name : ''grpo'')
                    in [''grpo'', ''rloo'', ''gspo'', ''cispo'', ''stepReinforce'']'
                  message: advantage.divideByStd applies only to grpo, rloo, gspo, cispo, stepReinforce
                - rule: '!has(self.advantage) || !has(self.advantage.gamma) || (has(self.name) ? self.name : ''grpo'') in
                    [''reinforcePlusPlus'', ''ppo'']'
                  message: advantage.gamma applies only to reinforcePlusPlus, ppo
                - rule: '!has(self.advantage) || !has(self.advantage.turnGamma) || (has(self.name) ? self.name : ''grpo'')
                    in [''stepReinforce'', ''ppo'']'
                  message: advantage.turnGamma applies only to stepReinforce, ppo
                - rule: '!has(self.advantage) || !has(self.advantage.gaeLambda) || (has(self.name) ? self.name : ''grpo'')
                    in [''ppo'']'
                  message: advantage.gaeLambda applies only to ppo
                - rule: '!has(self.advantage) || !has(self.advantage.biLevel) || (has(self.name) ? self.name : ''grpo'') in
                    [''ppo'']'
                  message: advantage.biLevel applies only to ppo
                - rule: '!has(self.advantage) || !has(self.advantage.kl) || (has(self.name) ? self.name : ''grpo'') in [''reinforcePlusPlus'',
                    ''ppo'']'
                  message: advantage.kl applies only to reinforcePlusPlus, ppo
              teacher:
                description: 'The model that the policy learns from, with `algorithm.name: distill` or `algorithm.advantage.teacherWeight`.
                  It must have the policy''s vocabulary. A loss function can also ask for its log-probabilities.'
                properties:
                  name:
                    description: A Hugging Face Hub ID or a folder. The model must have safetensors weights.
                    minLength: 1
                    type: string
                  revision:
                    minLength: 1
                    type: string
                    description: A branch, tag or commit on the Hub. It is resolved when the run starts, and the run stays
                      on that commit.
                  trustRemoteCode:
                    description: Whether to run Python code that is distributed with the model.
                    type: boolean
                    default: false
                  inference:
                    description: Gives the teacher inference engines in pods of its own, for a model that is too large to
                      sit beside the policy. By default the trainer's ranks hold the teacher.
                    properties:
                      resources:
                        description: The CPU, memory and other resources of each pod.
                        properties:
                          requests:
                            description: The resources that each pod reserves, as in a container spec.
                            type: object
                            additionalProperties:
                              minimum: 0
                              pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                              anyOf:
                              - type: integer
                              - type: string
                              x-kubernetes-int-or-string: true
                          limits:
                            description: The maximum resources that each pod may use, as in a container spec.
                            type: object
                            additionalProperties:
                              minimum: 0
                              pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                              anyOf:
                              - type: integer
                              - type: string
                              x-kubernetes-int-or-string: true
                        type: object
                        x-kubernetes-validations:
                        - rule: '!(has(self.requests) && ''nvidia.com/gpu'' in self.requests) && !(has(self.limits) && ''nvidia.com/gpu''
                            in self.limits)'
                          message: 'request GPUs with the field gpus: GPUs in resources would be reserved but not used'
                      pod:
                        description: Settings for these pods, which are merged over `spec.pod`.
                        properties:
                          image:
                            minLength: 1
                            type: string
                            description: The container image, which must have rljob installed. Defaults to the image set in
                              the Helm chart.
                          imagePullSecrets:
                            description: Secrets for pulling the image, as in a Pod spec.
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          env:
                            description: Environment variables, as in a container spec.
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          envFrom:
                            description: ConfigMaps and Secrets to read environment variables from, as in a container spec.
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          volumes:
                            description: Additional volumes, as in a Pod spec.
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          volumeMounts:
                            description: Additional volume mounts, as in a container spec.
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          nodeSelector:
                            description: Labels that the pod's node must have, as in a Pod spec.
                            type: object
                            additionalProperties:
                              type: string
                          tolerations:
                            description: The pod's tolerations, as in a Pod spec.
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          serviceAccountName:
                            maxLength: 253
                            pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                            type: string
                            description: The pod's ServiceAccount, as in a Pod spec. Its Kubernetes API token is not mounted,
                              unless `template` sets automountServiceAccountToken.
                          template:
                            description: A pod template for all other settings, which is merged over the fields above. The
                              job's container is named `main`. It cannot change a pod's name, namespace, owners or restartPolicy,
                              or the operator's rljob.dev labels.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                      replicas:
                        description: The number of pods. A local run starts the processes that these pods would run.
                        maximum: 4096
                        minimum: 1
                        type: integer
                        default: 1
                      gpus:
                        description: The number of GPUs in each pod.
                        maximum: 128
                        minimum: 0
                        type: integer
                        default: 0
                      engine:
                        enum:
                        - vllm
                        - transformers
                        type: string
                        description: The inference engine. Defaults to `vllm` where vLLM can run, and otherwise to `transformers`.
                          A classifier always runs in transformers.
                      tensorParallel:
                        description: The number of GPUs that each copy of the model is sharded across. Above 1 it needs vLLM.
                        maximum: 128
                        minimum: 1
                        type: integer
                        default: 1
                      gpuMemoryUtilization:
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        description: The fraction of each GPU's memory that vLLM uses. Defaults to 0.85.
                        minimum: 0
                      engineArgs:
                        type: object
                        description: Additional arguments for the vLLM engine, as in `spec.inference.engineArgs`.
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    x-kubernetes-validations:
                    - rule: self.tensorParallel <= 1 || (self.gpus > 0 && self.gpus % self.tensorParallel == 0)
                      message: tensorParallel must divide gpus, as an engine's GPUs are all in one pod
                    - rule: '!has(self.gpuMemoryUtilization) || self.gpus > 0'
                      message: gpuMemoryUtilization applies only with gpus
                    - rule: '!has(self.engine) || self.engine == ''vllm'' || (self.tensorParallel == 1 && !has(self.gpuMemoryUtilization)
                        && !has(self.engineArgs))'
                      message: tensorParallel, gpuMemoryUtilization and engineArgs apply only to the vllm engine
                required:
                - name
                type: object
              sampling:
                description: Settings for sampling replies during training. Only the end-of-sequence tokens are taken from
                  the model's generation_config.json.
                properties:
                  temperature:
                    description: The sampling temperature. 0 always picks the most likely token. Defaults to 1, or to 0 in
                      an evaluation with one sample per task.
                    minimum: 0
                    type: number
                  maxNewTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The maximum number of tokens in one reply. Defaults to half of `model.maxLength`, up to 1024.
                  topK:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Restricts sampling to this number of most likely tokens. By default there is no restriction.
                  topP:
                    description: Restricts sampling to the most likely tokens whose probabilities add up to this value. Defaults
                      to 1.0.
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    minimum: 0
                  stop:
                    description: Strings that end a reply. A stop string stays in the reply, but is not part of the answer.
                    items:
                      minLength: 1
                      type: string
                    maxItems: 32
                    type: array
                type: object
              evaluation:
                description: Settings for evaluating the model on held-out tasks.
                properties:
                  every:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The number of steps between evaluations. Whether or not it is set, an evaluation runs before
                      step 1 and after the last step.
                  episodes:
                    description: The maximum number of held-out tasks in each environment. Each task is run `samples` times.
                      0 disables evaluation. Defaults to 128. For Gymnasium it is the number of episodes, and defaults to
                      16.
                    maximum: 1000000
                    minimum: 0
                    type: integer
                  samples:
                    description: The number of episodes for each held-out task, from which pass@k is estimated. Defaults to
                      1.
                    maximum: 4096
                    minimum: 1
                    type: integer
                  sampling:
                    description: Sampling settings for evaluation. Fields that are not set come from `spec.sampling`, except
                      that the temperature is 0 if `samples` is 1.
                    properties:
                      temperature:
                        description: The sampling temperature. 0 always picks the most likely token. Defaults to 1, or to
                          0 in an evaluation with one sample per task.
                        minimum: 0
                        type: number
                      maxNewTokens:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: The maximum number of tokens in one reply. Defaults to half of `model.maxLength`, up
                          to 1024.
                      topK:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: Restricts sampling to this number of most likely tokens. By default there is no restriction.
                      topP:
                        description: Restricts sampling to the most likely tokens whose probabilities add up to this value.
                          Defaults to 1.0.
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        minimum: 0
                      stop:
                        description: Strings that end a reply. A stop string stays in the reply, but is not part of the answer.
                        items:
                          minLength: 1
                          type: string
                        maxItems: 32
                        type: array
                    type: object
                  metric:
                    description: 'The metric that decides which evaluation is the best: `reward`, `pass@K`, a reward''s label,
                      or the name of a PettingZoo agent. Prefix it with ENVIRONMENT/ to use only that environment. Defaults
                      to `reward`, or for sft to `loss`, of which the lowest is the best.'
                    maxLength: 400
                    minLength: 1
                    type: string
                  video:
                    description: For Gymnasium, whether each evaluation saves each environment's first episode as a GIF, under
                      videos/ in the run folder. Defaults to false.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - rule: '!has(self.samples) || self.samples == 1 || !has(self.sampling) || !has(self.sampling.temperature)
                    || self.sampling.temperature > 0.0'
                  message: 'at temperature 0 all samples of a task are identical: remove samples, or raise the temperature'
              checkpoint:
                description: Settings for how often checkpoints are saved, and how many are kept.
                properties:
                  every:
                    description: The interval between checkpoints, as a number of steps or a duration. The last step is always
                      saved, and so is each step whose evaluation is the best so far.
                    minimum: 1
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    anyOf:
                    - type: integer
                    - type: string
                    x-kubernetes-int-or-string: true
                    default: 30m
                  keep:
                    description: The number of most recent checkpoints to keep, in addition to the best one.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    default: 2
                type: object
              storage:
                description: The location of the run folder. Defaults to the Helm chart's `defaults.storage`, or else to a
                  new PersistentVolumeClaim that outlives the job. A local run uses --output instead.
                properties:
                  claimName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: The name of an existing PersistentVolumeClaim, of any access mode. Each job gets its own
                      folder in it.
                  uri:
                    maxLength: 512
                    pattern: ^s3://[A-Za-z0-9][-._A-Za-z0-9]*(/[^/?#\s]+)*/?$
                    type: string
                    description: An S3 location, as s3://BUCKET/PATH. Each job gets its own folder under it. The pods need
                      the standard AWS environment variables.
                  size:
                    minimum: 0
                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                    description: The size of the PersistentVolumeClaim that is created for the job. Defaults to the Helm chart's
                      `defaults.claimSize`, or more if the preflight estimates that the run needs it. Raising it expands the
                      claim, if the StorageClass allows that.
                    anyOf:
                    - type: integer
                    - type: string
                    x-kubernetes-int-or-string: true
                  storageClassName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: The StorageClass of the PersistentVolumeClaim that is created for the job. Defaults to the
                      cluster's default StorageClass.
                  retain:
                    type: boolean
                    description: Whether the PersistentVolumeClaim that is created for the job is kept when the job is deleted,
                      provided that it holds a run. Defaults to true.
                  folder:
                    maxLength: 200
                    pattern: ^[A-Za-z0-9][-._A-Za-z0-9]*(/[A-Za-z0-9][-._A-Za-z0-9]*)*$
                    type: string
                    description: A fixed name for the run folder, so that a job that is deleted and created again resumes
                      the same run. A job waits while another unfinished job has the same folder. Defaults to the job's name
                      and UID, as NAME-UID.
                  ephemeral:
                    type: boolean
                    description: Whether to run without persistent storage. Checkpoints and the trained model are then lost
                      with the driver's pod. Defaults to false.
                type: object
                x-kubernetes-validations:
                - rule: '[has(self.claimName), has(self.uri), has(self.size) || has(self.storageClassName) || has(self.retain)].filter(given,
                    given).size() <= 1'
                  message: storage takes only one of claimName, uri, or the settings for a new PersistentVolumeClaim (size,
                    storageClassName and retain)
                - rule: '!has(self.ephemeral) || !self.ephemeral || !(has(self.claimName) || has(self.uri) || has(self.size)
                    || has(self.storageClassName) || has(self.retain) || has(self.folder))'
                  message: storage.ephemeral stores nothing, so it takes no other field
                - rule: '!has(self.folder) || !has(self.retain) || self.retain'
                  message: 'storage.folder lets a later job resume the run, which retain: false would delete'
              modelCache:
                description: The volume into which a model from the Hugging Face Hub is downloaded once, before any GPU is
                  taken. Defaults to the Helm chart's `defaults.modelCache`, or else to `storage.claimName` if that is ReadWriteMany.
                  Without one, each pod downloads the model. A local run uses the Hugging Face cache instead.
                properties:
                  claimName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: The name of an existing ReadWriteMany PersistentVolumeClaim. The models go into its folder
                      rljob-models.
                  storageClassName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: A StorageClass that can provision ReadWriteMany volumes. The operator creates one PersistentVolumeClaim
                      of it in each namespace, which the jobs there share, and never deletes it.
                  size:
                    minimum: 0
                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                    description: The size with which that PersistentVolumeClaim is first created. Defaults to 500Gi.
                    anyOf:
                    - type: integer
                    - type: string
                    x-kubernetes-int-or-string: true
                  disabled:
                    type: boolean
                    description: Whether to use no cache, so that each pod downloads the model in each attempt. Defaults to
                      false.
                type: object
                x-kubernetes-validations:
                - rule: '[has(self.claimName), has(self.storageClassName), has(self.disabled) && self.disabled].filter(given,
                    given).size() <= 1'
                  message: 'modelCache takes only one of claimName, storageClassName and disabled: true'
                - rule: '!has(self.size) || has(self.storageClassName)'
                  message: 'modelCache.size applies only to a claim that is created: set storageClassName too'
              code:
                description: Your Python modules, which the job can import without a custom image.
                properties:
                  path:
                    minLength: 1
                    type: string
                    description: A folder of Python modules. A relative path is resolved from the manifest's folder.
                  configMap:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: The name of a ConfigMap in the job's namespace whose entries are Python files.
                  requirements:
                    description: 'Packages to install for your code only: pip requirements with optional versions, or paths
                      of wheels.'
                    items:
                      maxLength: 253
                      pattern: ^[^-@:\s][^@:\n]*$
                      type: string
                    maxItems: 64
                    type: array
                type: object
                x-kubernetes-validations:
                - rule: 'has(self.path) ? !has(self.configMap) : has(self.configMap) || has(self.requirements)'
                  message: code takes one of path and configMap, or only requirements
              trainer:
                description: The trainer's pods. For a language model they run one DeepSpeed rank per GPU, or one per pod
                  if they have no GPUs. A Gymnasium job has one pod, with at most one GPU.
                properties:
                  resources:
                    description: The CPU, memory and other resources of each pod.
                    properties:
                      requests:
                        description: The resources that each pod reserves, as in a container spec.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          anyOf:
                          - type: integer
                          - type: string
                          x-kubernetes-int-or-string: true
                      limits:
                        description: The maximum resources that each pod may use, as in a container spec.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          anyOf:
                          - type: integer
                          - type: string
                          x-kubernetes-int-or-string: true
                    type: object
                    x-kubernetes-validations:
                    - rule: '!(has(self.requests) && ''nvidia.com/gpu'' in self.requests) && !(has(self.limits) && ''nvidia.com/gpu''
                        in self.limits)'
                      message: 'request GPUs with the field gpus: GPUs in resources would be reserved but not used'
                  pod:
                    description: Settings for these pods, which are merged over `spec.pod`.
                    properties:
                      image:
                        minLength: 1
                        type: string
                        description: The container image, which must have rljob installed. Defaults to the image set in the
                          Helm chart.
                      imagePullSecrets:
                        description: Secrets for pulling the image, as in a Pod spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      env:
                        description: Environment variables, as in a container spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      envFrom:
                        description: ConfigMaps and Secrets to read environment variables from, as in a container spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumes:
                        description: Additional volumes, as in a Pod spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumeMounts:
                        description: Additional volume mounts, as in a container spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      nodeSelector:
                        description: Labels that the pod's node must have, as in a Pod spec.
                        type: object
                        additionalProperties:
                          type: string
                      tolerations:
                        description: The pod's tolerations, as in a Pod spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      serviceAccountName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        description: The pod's ServiceAccount, as in a Pod spec. Its Kubernetes API token is not mounted,
                          unless `template` sets automountServiceAccountToken.
                      template:
                        description: A pod template for all other settings, which is merged over the fields above. The job's
                          container is named `main`. It cannot change a pod's name, namespace, owners or restartPolicy, or
                          the operator's rljob.dev labels.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  replicas:
                    description: The number of pods. A local run starts the processes that these pods would run.
                    maximum: 4096
                    minimum: 1
                    type: integer
                    default: 1
                  gpus:
                    description: The number of GPUs in each pod.
                    maximum: 128
                    minimum: 0
                    type: integer
                    default: 0
                  deepspeed:
                    description: DeepSpeed settings, which decide how the model is sharded across the ranks.
                    properties:
                      zero:
                        maximum: 3
                        minimum: 1
                        type: integer
                        description: The ZeRO stage. Defaults to 1 on a single rank without offload, to 3 with `expertParallel`
                          or on several ranks that hold a model or teacher with over 3 billion parameters, and otherwise to
                          2.
                      offload:
                        description: Whether the optimizer keeps its state in host memory and runs its steps on the CPU.
                        type: boolean
                        default: false
                      config:
                        description: Additional settings in DeepSpeed's JSON configuration format, which are merged in last.
                          Those that RLJob controls, such as the batch sizes, the optimizer and the precision, are refused.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  microBatchTokens:
                    maximum: 16777216
                    minimum: 1
                    type: integer
                    description: The maximum number of tokens that are packed into one rank's forward and backward pass. A
                      longer row gets a pass of its own. Defaults to 8192, or 1024 on a CPU.
                  gradientCheckpointing:
                    type: boolean
                    description: Whether to recompute activations in the backward pass instead of storing them. Defaults to
                      true on GPUs. On a CPU it defaults to true only if `microBatchTokens` or `model.maxLength` is above
                      2048.
                  routingReplay:
                    type: boolean
                    description: For a mixture of experts, whether the trainer sends each token to the experts that the engine
                      sent it to. By default it does if the model and the engines allow it. With true, the job fails if they
                      do not.
                  sequenceParallel:
                    maximum: 4096
                    minimum: 1
                    type: integer
                    description: The number of ranks that share each row, and so divide its activations between them. It must
                      divide both the number of ranks and the model's number of attention heads. Defaults to 1, with which
                      a row stays on one rank.
                  expertParallel:
                    maximum: 4096
                    minimum: 1
                    type: integer
                    description: The number of ranks that share the experts of a mixture of experts. Each holds an equal part
                      of every layer's experts, and tokens are sent to them. It must divide both the number of experts and
                      the number of ranks, and above 1 it needs ZeRO-3. Defaults to 1, with which every rank runs all experts.
                  mountStorage:
                    type: boolean
                    description: Whether the trainer's pods mount the run's PersistentVolumeClaim if it is ReadWriteMany,
                      so that the ranks write and read checkpoints themselves. By default they do, until an attempt has released
                      its GPUs because a trainer pod could not start. Set it to false if the trainer's nodes cannot mount
                      the claim.
                type: object
                x-kubernetes-validations:
                - rule: '!has(self.sequenceParallel) || self.sequenceParallel < 1 || (self.replicas * (self.gpus > 0 ? self.gpus
                    : 1)) % self.sequenceParallel == 0'
                  message: sequenceParallel must divide the number of ranks, which is replicas times gpus, or replicas without
                    GPUs
                - rule: '!has(self.expertParallel) || self.expertParallel < 1 || (self.replicas * (self.gpus > 0 ? self.gpus
                    : 1)) % self.expertParallel == 0'
                  message: expertParallel must divide the number of ranks, which is replicas times gpus, or replicas without
                    GPUs
                - rule: '!has(self.expertParallel) || self.expertParallel == 1 || !has(self.deepspeed) || !has(self.deepspeed.zero)
                    || self.deepspeed.zero == 3'
                  message: 'expertParallel needs ZeRO-3: remove deepspeed.zero, or set it to 3'
              inference:
                description: The inference engines that sample replies. If only the trainer has GPUs, the engines share them,
                  alternating with the trainer.
                properties:
                  resources:
                    description: The CPU, memory and other resources of each pod.
                    properties:
                      requests:
                        description: The resources that each pod reserves, as in a container spec.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          anyOf:
                          - type: integer
                          - type: string
                          x-kubernetes-int-or-string: true
                      limits:
                        description: The maximum resources that each pod may use, as in a container spec.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          anyOf:
                          - type: integer
                          - type: string
                          x-kubernetes-int-or-string: true
                    type: object
                    x-kubernetes-validations:
                    - rule: '!(has(self.requests) && ''nvidia.com/gpu'' in self.requests) && !(has(self.limits) && ''nvidia.com/gpu''
                        in self.limits)'
                      message: 'request GPUs with the field gpus: GPUs in resources would be reserved but not used'
                  pod:
                    description: Settings for these pods, which are merged over `spec.pod`.
                    properties:
                      image:
                        minLength: 1
                        type: string
                        description: The container image, which must have rljob installed. Defaults to the image set in the
                          Helm chart.
                      imagePullSecrets:
                        description: Secrets for pulling the image, as in a Pod spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      env:
                        description: Environment variables, as in a container spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      envFrom:
                        description: ConfigMaps and Secrets to read environment variables from, as in a container spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumes:
                        description: Additional volumes, as in a Pod spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumeMounts:
                        description: Additional volume mounts, as in a container spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      nodeSelector:
                        description: Labels that the pod's node must have, as in a Pod spec.
                        type: object
                        additionalProperties:
                          type: string
                      tolerations:
                        description: The pod's tolerations, as in a Pod spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      serviceAccountName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        description: The pod's ServiceAccount, as in a Pod spec. Its Kubernetes API token is not mounted,
                          unless `template` sets automountServiceAccountToken.
                      template:
                        description: A pod template for all other settings, which is merged over the fields above. The job's
                          container is named `main`. It cannot change a pod's name, namespace, owners or restartPolicy, or
                          the operator's rljob.dev labels.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  replicas:
                    description: The number of pods. A local run starts the processes that these pods would run.
                    maximum: 4096
                    minimum: 1
                    type: integer
                    default: 1
                  gpus:
                    description: The number of GPUs in each pod.
                    maximum: 128
                    minimum: 0
                    type: integer
                    default: 0
                  engine:
                    enum:
                    - vllm
                    - transformers
                    type: string
                    description: The inference engine. Defaults to `vllm` where vLLM can run, and otherwise to `transformers`.
                  colocate:
                    type: boolean
                    description: Whether the engines run in the trainer's pods, alternating with the trainer. Defaults to
                      true if only the trainer has GPUs.
                  tensorParallel:
                    description: The number of GPUs that each vLLM engine is sharded across.
                    maximum: 128
                    minimum: 1
                    type: integer
                    default: 1
                  gpuMemoryUtilization:
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    description: The fraction of each GPU's memory that vLLM uses. Defaults to 0.85, or 0.75 for colocated
                      engines.
                    minimum: 0
                  engineArgs:
                    description: Additional arguments for the vLLM engine, by their Python names, such as max_num_seqs. Those
                      that RLJob controls, such as max_model_len, are refused.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                x-kubernetes-validations:
                - rule: '!has(self.colocate) || !self.colocate || self.gpus == 0'
                  message: 'colocated engines use the trainer''s GPUs: remove either gpus or colocate'
                - rule: '!has(self.engine) || self.engine == ''vllm'' || (self.tensorParallel == 1 && !has(self.gpuMemoryUtilization)
                    && !has(self.engineArgs))'
                  message: tensorParallel, gpuMemoryUtilization and engineArgs apply only to the vllm engine
              rollout:
                description: The rollout workers, which run episodes and compute rewards.
                properties:
                  resources:
                    description: The CPU, memory and other resources of each pod.
                    properties:
                      requests:
                        description: The resources that each pod reserves, as in a container spec.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          anyOf:
                          - type: integer
                          - type: string
                          x-kubernetes-int-or-string: true
                      limits:
                        description: The maximum resources that each pod may use, as in a container spec.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          anyOf:
                          - type: integer
                          - type: string
                          x-kubernetes-int-or-string: true
                    type: object
                    x-kubernetes-validations:
                    - rule: '!(has(self.requests) && ''nvidia.com/gpu'' in self.requests) && !(has(self.limits) && ''nvidia.com/gpu''
                        in self.limits)'
                      message: 'request GPUs with the field gpus: GPUs in resources would be reserved but not used'
                  pod:
                    description: Settings for these pods, which are merged over `spec.pod`.
                    properties:
                      image:
                        minLength: 1
                        type: string
                        description: The container image, which must have rljob installed. Defaults to the image set in the
                          Helm chart.
                      imagePullSecrets:
                        description: Secrets for pulling the image, as in a Pod spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      env:
                        description: Environment variables, as in a container spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      envFrom:
                        description: ConfigMaps and Secrets to read environment variables from, as in a container spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumes:
                        description: Additional volumes, as in a Pod spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumeMounts:
                        description: Additional volume mounts, as in a container spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      nodeSelector:
                        description: Labels that the pod's node must have, as in a Pod spec.
                        type: object
                        additionalProperties:
                          type: string
                      tolerations:
                        description: The pod's tolerations, as in a Pod spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      serviceAccountName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        description: The pod's ServiceAccount, as in a Pod spec. Its Kubernetes API token is not mounted,
                          unless `template` sets automountServiceAccountToken.
                      template:
                        description: A pod template for all other settings, which is merged over the fields above. The job's
                          container is named `main`. It cannot change a pod's name, namespace, owners or restartPolicy, or
                          the operator's rljob.dev labels.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  replicas:
                    description: The number of pods. A local run starts the processes that these pods would run.
                    maximum: 4096
                    minimum: 1
                    type: integer
                    default: 1
                type: object
              sandboxes:
                description: Settings that apply to all of the job's sandboxes.
                properties:
                  max:
                    description: The maximum number of sandboxes that the job has at a time, both in use and started in advance.
                      On a cluster the job may get fewer, because all jobs share the Helm chart's `sandboxPolicy.total`. Defaults
                      to 64.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  checkSolutions:
                    description: Which agent tasks the preflight checks with their reference solutions. `first` checks each
                      environment's first task, and refuses the job if its solution earns no reward, or if an idle agent earns
                      the full reward. `all` checks every task, and refuses the job if a solution scores below 1 or if tests
                      pass on an untouched sandbox. With either, a solution may also be run during training when a whole group
                      scores 0, to tell broken tests from a hard task. `none` turns off these checks. Defaults to `first`.
                    enum:
                    - first
                    - all
                    - none
                    type: string
                  allowUnisolated:
                    description: Whether the job may run with weaker isolation instead of being refused. On a cluster that
                      does not enforce NetworkPolicies, sandboxes then have an open network. In a local run, a sandbox with
                      egress gets this machine's whole network. Without bubblewrap, the code reward and text environments
                      run as your user, with no isolation at all. Agents always need bubblewrap in a local run. Defaults to
                      false.
                    type: boolean
                  localImages:
                    description: For a local run, maps each image name, or `*` for any image, to a folder with the image's
                      unpacked files, or to `/` for this machine's files. Any other image is pulled.
                    type: object
                    additionalProperties:
                      type: string
                type: object
              driver:
                description: Settings for the preflight, driver and Ray head pods.
                properties:
                  resources:
                    description: The CPU, memory and other resources of each pod.
                    properties:
                      requests:
                        description: The resources that each pod reserves, as in a container spec.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          anyOf:
                          - type: integer
                          - type: string
                          x-kubernetes-int-or-string: true
                      limits:
                        description: The maximum resources that each pod may use, as in a container spec.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          anyOf:
                          - type: integer
                          - type: string
                          x-kubernetes-int-or-string: true
                    type: object
                    x-kubernetes-validations:
                    - rule: '!(has(self.requests) && ''nvidia.com/gpu'' in self.requests) && !(has(self.limits) && ''nvidia.com/gpu''
                        in self.limits)'
                      message: 'request GPUs with the field gpus: GPUs in resources would be reserved but not used'
                  pod:
                    description: Settings for these pods, which are merged over `spec.pod`.
                    properties:
                      image:
                        minLength: 1
                        type: string
                        description: The container image, which must have rljob installed. Defaults to the image set in the
                          Helm chart.
                      imagePullSecrets:
                        description: Secrets for pulling the image, as in a Pod spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      env:
                        description: Environment variables, as in a container spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      envFrom:
                        description: ConfigMaps and Secrets to read environment variables from, as in a container spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumes:
                        description: Additional volumes, as in a Pod spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumeMounts:
                        description: Additional volume mounts, as in a container spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      nodeSelector:
                        description: Labels that the pod's node must have, as in a Pod spec.
                        type: object
                        additionalProperties:
                          type: string
                      tolerations:
                        description: The pod's tolerations, as in a Pod spec.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      serviceAccountName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        description: The pod's ServiceAccount, as in a Pod spec. Its Kubernetes API token is not mounted,
                          unless `template` sets automountServiceAccountToken.
                      template:
                        description: A pod template for all other settings, which is merged over the fields above. The job's
                          container is named `main`. It cannot change a pod's name, namespace, owners or restartPolicy, or
                          the operator's rljob.dev labels.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                type: object
              pod:
                description: Settings for every pod of the job except sandboxes, which are merged over the Helm chart's `defaults.pod`.
                properties:
                  image:
                    minLength: 1
                    type: string
                    description: The container image, which must have rljob installed. Defaults to the image set in the Helm
                      chart.
                  imagePullSecrets:
                    description: Secrets for pulling the image, as in a Pod spec.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  env:
                    description: Environment variables, as in a container spec.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  envFrom:
                    description: ConfigMaps and Secrets to read environment variables from, as in a container spec.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  volumes:
                    description: Additional volumes, as in a Pod spec.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  volumeMounts:
                    description: Additional volume mounts, as in a container spec.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  nodeSelector:
                    description: Labels that the pod's node must have, as in a Pod spec.
                    type: object
                    additionalProperties:
                      type: string
                  tolerations:
                    description: The pod's tolerations, as in a Pod spec.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  serviceAccountName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: The pod's ServiceAccount, as in a Pod spec. Its Kubernetes API token is not mounted, unless
                      `template` sets automountServiceAccountToken.
                  template:
                    description: A pod template for all other settings, which is merged over the fields above. The job's container
                      is named `main`. It cannot change a pod's name, namespace, owners or restartPolicy, or the operator's
                      rljob.dev labels.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
              tracking:
                description: Experiment trackers that receive the run's metrics. A tracker that is down never stops training.
                properties:
                  tensorboard:
                    description: Set this to {} to write TensorBoard event files to tensorboard/ in the run folder.
                    properties: {}
                    type: object
                  mlflow:
                    description: Sends metrics to an MLflow server. To authenticate, set MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME
                      and MLFLOW_TRACKING_PASSWORD.
                    properties:
                      uri:
                        maxLength: 2048
                        pattern: ^https?://[^@?#\s]+$
                        type: string
                        description: The URL of the tracking server. Defaults to the environment variable MLFLOW_TRACKING_URI.
                      experiment:
                        description: The name of the MLflow experiment, which is created if it does not exist.
                        maxLength: 256
                        minLength: 1
                        type: string
                        default: rljob
                    type: object
                  wandb:
                    description: Sends metrics to Weights & Biases. Requires the environment variable WANDB_API_KEY, or WANDB_MODE=offline.
                    properties:
                      project:
                        description: The name of the project, which is created if it does not exist.
                        maxLength: 128
                        minLength: 1
                        type: string
                        default: rljob
                      entity:
                        minLength: 1
                        type: string
                        description: The team or user that owns the project. Defaults to the API key's entity.
                      group:
                        minLength: 1
                        type: string
                        description: The name of a group in which related runs are shown together.
                    type: object
                type: object
              timeouts:
                description: Time limits after which an attempt, or a call into your code, counts as stalled.
                properties:
                  startup:
                    description: The maximum time that a part of startup, such as loading the model, may go without progress.
                      It also limits the wait for a lost engine or rollout worker to be replaced. The preflight gets twice
                      this time in all.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    default: 30m
                  step:
                    description: The maximum time that sampling, training, evaluating or saving may go without progress before
                      the attempt fails. It does not limit the duration of a step that is making progress.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    default: 30m
                  call:
                    description: 'The time limit for one call into your code: an import, a reward, a tool, or an environment''s
                      reset or step. It also limits each shell command of the built-in agent. An import always gets at least
                      10s.'
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    default: 2m
                  scheduling:
                    description: The maximum time that some of the job's pods may hold GPUs while others cannot start. After
                      that, all pods are released and the job tries again, which does not count against `backoffLimit`. Defaults
                      to `15m`.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                type: object
              backoffLimit:
                description: The number of times that a failed attempt is retried. The count starts again whenever an attempt
                  saves a new checkpoint. Evictions and preemptions do not count, unless a pod was evicted for using more
                  than it requested. An error that a retry cannot fix, such as invalid data, fails the job at once.
                maximum: 1000
                minimum: 0
                type: integer
                default: 3
              suspend:
                description: If true, the job saves a checkpoint after its current step and releases all its pods. Setting
                  it back to false resumes the run.
                type: boolean
                default: false
              activeDeadlineSeconds:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: The number of seconds after which the job fails, counted from when it started, was last resumed,
                  or was last admitted by Kueue.
              ttlSecondsAfterFinished:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: The number of seconds after which a job that has succeeded or failed is deleted. Its stored run
                  is kept, unless `storage.retain` is false.
            type: object
            x-kubernetes-validations:
            - rule: '!has(self.entrypoint) || self.mode == ''train'''
              message: 'mode applies only to a job without an entrypoint: remove mode'
            - rule: '!has(self.entrypoint) || !has(self.inference) || self.inference.tensorParallel == 1'
              message: inference.tensorParallel applies only to a job without an entrypoint
            - rule: '!(has(self.from)) || !has(self.entrypoint)'
              message: from applies only to a job without an entrypoint
            - rule: '!(has(self.model)) || !has(self.entrypoint)'
              message: model applies only to a job without an entrypoint
            - rule: '!(has(self.modelCache)) || !has(self.entrypoint)'
              message: modelCache applies only to a job without an entrypoint
            - rule: '!(has(self.teacher)) || !has(self.entrypoint)'
              message: teacher applies only to a job without an entrypoint
            - rule: '!(has(self.rewardModels)) || !has(self.entrypoint)'
              message: rewardModels applies only to a job without an entrypoint
            - rule: '!(has(self.network)) || !has(self.entrypoint)'
              message: network applies only to a job without an entrypoint
            - rule: '!(has(self.environments)) || !has(self.entrypoint)'
              message: environments applies only to a job without an entrypoint
            - rule: '!(has(self.algorithm)) || !has(self.entrypoint)'
              message: algorithm applies only to a job without an entrypoint
            - rule: '!(has(self.sampling)) || !has(self.entrypoint)'
              message: sampling applies only to a job without an entrypoint
            - rule: '!(has(self.evaluation)) || !has(self.entrypoint)'
              message: evaluation applies only to a job without an entrypoint
            - rule: '!(has(self.trainer) && has(self.trainer.deepspeed)) || !has(self.entrypoint)'
              message: trainer.deepspeed applies only to a job without an entrypoint
            - rule: '!(has(self.trainer) && has(self.trainer.microBatchTokens)) || !has(self.entrypoint)'
              message: trainer.microBatchTokens applies only to a job without an entrypoint
            - rule: '!(has(self.trainer) && has(self.trainer.gradientCheckpointing)) || !has(self.entrypoint)'
              message: trainer.gradientCheckpointing applies only to a job without an entrypoint
            - rule: '!(has(self.trainer) && has(self.trainer.routingReplay)) || !has(self.entrypoint)'
              message: trainer.routingReplay applies only to a job without an entrypoint
            - rule: '!(has(self.trainer) && has(self.trainer.sequenceParallel)) || !has(self.entrypoint)'
              message: trainer.sequenceParallel applies only to a job without an entrypoint
            - rule: '!(has(self.trainer) && has(self.trainer.mountStorage)) || !has(self.entrypoint)'
              message: trainer.mountStorage applies only to a job without an entrypoint
            - rule: '!(has(self.trainer) && has(self.trainer.expertParallel)) || !has(self.entrypoint)'
              message: trainer.expertParallel applies only to a job without an entrypoint
            - rule: '!(has(self.inference) && has(self.inference.engine)) || !has(self.entrypoint)'
              message: inference.engine applies only to a job without an entrypoint
            - rule: '!(has(self.inference) && has(self.inference.colocate)) || !has(self.entrypoint)'
              message: inference.colocate applies only to a job without an entrypoint
            - rule: '!(has(self.inference) && has(self.inference.gpuMemoryUtilization)) || !has(self.entrypoint)'
              message: inference.gpuMemoryUtilization applies only to a job without an entrypoint
            - rule: '!(has(self.inference) && has(self.inference.engineArgs)) || !has(self.entrypoint)'
              message: inference.engineArgs applies only to a job without an entrypoint
            - rule: has(self.steps) || self.mode == 'evaluate' || has(self.entrypoint)
              message: steps is required, unless mode is evaluate
            - rule: self.mode != 'evaluate' || !has(self.evaluation) || !has(self.evaluation.episodes) || self.evaluation.episodes
                > 0
              message: with evaluation.episodes 0 there is nothing to evaluate
            - rule: has(self.from) || has(self.entrypoint) || (has(self.environments) && size(self.environments) > 0)
              message: environments are required, unless they come from the checkpoint in spec.from
            - rule: '!((has(self.environments) && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo))) && (has(self.environments)
                && self.environments.exists(e, has(e.dataset) || has(e.text) || has(e.agent) || has(e.episodes))))'
              message: gymnasium and pettingzoo environments cannot be mixed with those of a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.name)) || self.algorithm.name == ''ppo'' || !(has(self.environments)
                && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: 'gymnasium and pettingzoo environments are trained with ppo: set algorithm.name to ppo, or remove it'
            - rule: '!has(self.trainer) || (self.trainer.replicas == 1 && self.trainer.gpus <= 1) || !(has(self.environments)
                && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: 'gymnasium and pettingzoo environments have one learner: trainer takes one replica, and at most one
                GPU'
            - rule: '!(has(self.algorithm) && has(self.algorithm.minibatches)) || !(has(self.environments) && self.environments.exists(e,
                has(e.dataset) || has(e.text) || has(e.agent) || has(e.episodes))) || self.algorithm.minibatches <= (has(self.algorithm.groupSize)
                ? self.algorithm.groupSize : 8) * (has(self.algorithm.groupsPerStep) ? self.algorithm.groupsPerStep : 16)'
              message: there are more minibatches than episodes in a step
            - rule: '!(has(self.model)) || !(has(self.environments) && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: model applies only to a language model
            - rule: '!(has(self.modelCache)) || !(has(self.environments) && self.environments.exists(e, has(e.gymnasium) ||
                has(e.pettingzoo)))'
              message: modelCache applies only to a language model
            - rule: '!(has(self.teacher)) || !(has(self.environments) && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: teacher applies only to a language model
            - rule: '!(has(self.rewardModels)) || !(has(self.environments) && self.environments.exists(e, has(e.gymnasium)
                || has(e.pettingzoo)))'
              message: rewardModels applies only to a language model
            - rule: '!(has(self.sampling)) || !(has(self.environments) && self.environments.exists(e, has(e.gymnasium) ||
                has(e.pettingzoo)))'
              message: sampling applies only to a language model
            - rule: '!(has(self.inference)) || !(has(self.environments) && self.environments.exists(e, has(e.gymnasium) ||
                has(e.pettingzoo)))'
              message: inference applies only to a language model
            - rule: '!(has(self.trainer) && has(self.trainer.deepspeed)) || !(has(self.environments) && self.environments.exists(e,
                has(e.gymnasium) || has(e.pettingzoo)))'
              message: trainer.deepspeed applies only to a language model
            - rule: '!(has(self.trainer) && has(self.trainer.microBatchTokens)) || !(has(self.environments) && self.environments.exists(e,
                has(e.gymnasium) || has(e.pettingzoo)))'
              message: trainer.microBatchTokens applies only to a language model
            - rule: '!(has(self.trainer) && has(self.trainer.gradientCheckpointing)) || !(has(self.environments) && self.environments.exists(e,
                has(e.gymnasium) || has(e.pettingzoo)))'
              message: trainer.gradientCheckpointing applies only to a language model
            - rule: '!(has(self.trainer) && has(self.trainer.routingReplay)) || !(has(self.environments) && self.environments.exists(e,
                has(e.gymnasium) || has(e.pettingzoo)))'
              message: trainer.routingReplay applies only to a language model
            - rule: '!(has(self.trainer) && has(self.trainer.sequenceParallel)) || !(has(self.environments) && self.environments.exists(e,
                has(e.gymnasium) || has(e.pettingzoo)))'
              message: trainer.sequenceParallel applies only to a language model
            - rule: '!(has(self.trainer) && has(self.trainer.mountStorage)) || !(has(self.environments) && self.environments.exists(e,
                has(e.gymnasium) || has(e.pettingzoo)))'
              message: trainer.mountStorage applies only to a language model
            - rule: '!(has(self.trainer) && has(self.trainer.expertParallel)) || !(has(self.environments) && self.environments.exists(e,
                has(e.gymnasium) || has(e.pettingzoo)))'
              message: trainer.expertParallel applies only to a language model
            - rule: '!(has(self.evaluation) && has(self.evaluation.samples)) || !(has(self.environments) && self.environments.exists(e,
                has(e.gymnasium) || has(e.pettingzoo)))'
              message: evaluation.samples applies only to a language model
            - rule: '!(has(self.evaluation) && has(self.evaluation.sampling)) || !(has(self.environments) && self.environments.exists(e,
                has(e.gymnasium) || has(e.pettingzoo)))'
              message: evaluation.sampling applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.groupSize)) || !(has(self.environments) && self.environments.exists(e,
                has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.groupSize applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.groupsPerStep)) || !(has(self.environments) && self.environments.exists(e,
                has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.groupsPerStep applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.maxRefills)) || !(has(self.environments) && self.environments.exists(e,
                has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.maxRefills applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.maxStaleness)) || !(has(self.environments) && self.environments.exists(e,
                has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.maxStaleness applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.critic)) || !(has(self.environments) && self.environments.exists(e,
                has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.critic applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.weightDecay)) || !(has(self.environments) && self.environments.exists(e,
                has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.weightDecay applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.maskTruncated)) || !(has(self.environments)
                && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.loss.maskTruncated applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.advantage) && has(self.algorithm.advantage.turnGamma)) ||
                !(has(self.environments) && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.advantage.turnGamma applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.advantage) && has(self.algorithm.advantage.biLevel)) || !(has(self.environments)
                && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.advantage.biLevel applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.advantage) && has(self.algorithm.advantage.kl)) || !(has(self.environments)
                && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.advantage.kl applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.advantage) && has(self.algorithm.advantage.teacherWeight))
                || !(has(self.environments) && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.advantage.teacherWeight applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.advantage) && has(self.algorithm.advantage.keepShare)) ||
                !(has(self.environments) && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.advantage.keepShare applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.advantage) && has(self.algorithm.advantage.function)) ||
                !(has(self.environments) && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.advantage.function applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.advantage) && has(self.algorithm.advantage.config)) || !(has(self.environments)
                && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.advantage.config applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.advantage) && has(self.algorithm.advantage.baseline)) ||
                !(has(self.environments) && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.advantage.baseline applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.advantage) && has(self.algorithm.advantage.divideByStd))
                || !(has(self.environments) && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.advantage.divideByStd applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.name)) || !(has(self.environments)
                && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.loss.name applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.dualClip)) || !(has(self.environments)
                && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.loss.dualClip applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.maxImportance)) || !(has(self.environments)
                && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.loss.maxImportance applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.average)) || !(has(self.environments)
                && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.loss.average applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.kl)) || !(has(self.environments)
                && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.loss.kl applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.function)) || !(has(self.environments)
                && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.loss.function applies only to a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.config)) || !(has(self.environments)
                && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: algorithm.loss.config applies only to a language model
            - rule: '!(has(self.network)) || !(has(self.environments) && self.environments.exists(e, has(e.dataset) || has(e.text)
                || has(e.agent) || has(e.episodes)))'
              message: network applies only to gymnasium and pettingzoo environments
            - rule: '!(has(self.algorithm) && has(self.algorithm.transitionsPerStep)) || !(has(self.environments) && self.environments.exists(e,
                has(e.dataset) || has(e.text) || has(e.agent) || has(e.episodes)))'
              message: algorithm.transitionsPerStep applies only to gymnasium and pettingzoo environments
            - rule: '!(has(self.algorithm) && has(self.algorithm.normalizeRewards)) || !(has(self.environments) && self.environments.exists(e,
                has(e.dataset) || has(e.text) || has(e.agent) || has(e.episodes)))'
              message: algorithm.normalizeRewards applies only to gymnasium and pettingzoo environments
            - rule: '!(has(self.evaluation) && has(self.evaluation.video)) || !(has(self.environments) && self.environments.exists(e,
                has(e.dataset) || has(e.text) || has(e.agent) || has(e.episodes)))'
              message: evaluation.video applies only to gymnasium and pettingzoo environments
            - rule: self.mode != 'train' || (has(self.from) && has(self.from.resume) && self.from.resume) || has(self.teacher)
                || !(has(self.algorithm) && (has(self.algorithm.name) && self.algorithm.name == 'distill' || has(self.algorithm.advantage)
                && has(self.algorithm.advantage.teacherWeight)))
              message: 'algorithm.name distill and algorithm.advantage.teacherWeight need a teacher: set teacher.name'
            - rule: '!has(self.teacher) || (has(self.from) && has(self.from.resume) && self.from.resume) || (has(self.algorithm)
                && (has(self.algorithm.name) && self.algorithm.name == ''distill'' || has(self.algorithm.advantage) && has(self.algorithm.advantage.teacherWeight)))
                || (has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.function))'
              message: 'nothing uses teacher: set algorithm.name to distill, or set algorithm.advantage.teacherWeight to add
                the teacher to the rewards'
            - rule: '!has(self.environments) || (has(self.from) && has(self.from.resume) && self.from.resume) || (has(self.algorithm)
                && has(self.algorithm.name) && self.algorithm.name in [''sft'', ''distill'']) || self.environments.all(e,
                !has(e.dataset) || has(e.dataset.rewards))'
              message: a dataset needs rewards, unless algorithm.name is sft or distill
            - rule: '!has(self.environments) || (has(self.from) && has(self.from.resume) && self.from.resume) || (has(self.algorithm)
                && has(self.algorithm.name) && self.algorithm.name == ''sft'') || !self.environments.exists(e, has(e.episodes)
                || has(e.dataset) && has(e.dataset.completionColumn))'
              message: an environment's episodes and dataset.completionColumn apply only to algorithm.name sft
            - rule: '!has(self.environments) || !(has(self.algorithm) && has(self.algorithm.name) && self.algorithm.name ==
                ''sft'') || !self.environments.exists(e, (has(e.text) || has(e.agent)) && e.weight > 0.0)'
              message: 'a text or agent environment has no replies for sft to train on: give it weight 0 to only evaluate,
                or train on the episodes of a run of it'
            - rule: self.mode != 'rollout' || !(has(self.algorithm) && has(self.algorithm.name) && self.algorithm.name ==
                'sft')
              message: 'mode rollout samples episodes, which sft does not: remove algorithm.name'
            - rule: '!(has(self.algorithm) && has(self.algorithm.name) && self.algorithm.name == ''sft'') || !has(self.algorithm.epochs)'
              message: 'algorithm.epochs does not apply to sft: raise steps to pass over the data again'
            - rule: '!(has(self.algorithm) && has(self.algorithm.groupSize)) || !(has(self.algorithm) && has(self.algorithm.name)
                && self.algorithm.name == ''sft'')'
              message: algorithm.groupSize applies only to algorithms other than sft
            - rule: '!(has(self.algorithm) && has(self.algorithm.maxRefills)) || !(has(self.algorithm) && has(self.algorithm.name)
                && self.algorithm.name == ''sft'')'
              message: algorithm.maxRefills applies only to algorithms other than sft
            - rule: '!(has(self.algorithm) && has(self.algorithm.maxStaleness)) || !(has(self.algorithm) && has(self.algorithm.name)
                && self.algorithm.name == ''sft'')'
              message: algorithm.maxStaleness applies only to algorithms other than sft
            - rule: '!(has(self.algorithm) && has(self.algorithm.minibatches)) || !(has(self.algorithm) && has(self.algorithm.name)
                && self.algorithm.name == ''sft'')'
              message: algorithm.minibatches applies only to algorithms other than sft
            - rule: '!(has(self.algorithm) && has(self.algorithm.advantage)) || !(has(self.algorithm) && has(self.algorithm.name)
                && self.algorithm.name == ''sft'')'
              message: algorithm.advantage applies only to algorithms other than sft
            - rule: '!(has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.name)) || !(has(self.algorithm)
                && has(self.algorithm.name) && self.algorithm.name == ''sft'')'
              message: algorithm.loss.name applies only to algorithms other than sft
            - rule: '!(has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.clipLow)) || !(has(self.algorithm)
                && has(self.algorithm.name) && self.algorithm.name == ''sft'')'
              message: algorithm.loss.clipLow applies only to algorithms other than sft
            - rule: '!(has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.clipHigh)) || !(has(self.algorithm)
                && has(self.algorithm.name) && self.algorithm.name == ''sft'')'
              message: algorithm.loss.clipHigh applies only to algorithms other than sft
            - rule: '!(has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.dualClip)) || !(has(self.algorithm)
                && has(self.algorithm.name) && self.algorithm.name == ''sft'')'
              message: algorithm.loss.dualClip applies only to algorithms other than sft
            - rule: '!(has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.maxImportance)) || !(has(self.algorithm)
                && has(self.algorithm.name) && self.algorithm.name == ''sft'')'
              message: algorithm.loss.maxImportance applies only to algorithms other than sft
            - rule: '!(has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.maskTruncated)) || !(has(self.algorithm)
                && has(self.algorithm.name) && self.algorithm.name == ''sft'')'
              message: algorithm.loss.maskTruncated applies only to algorithms other than sft
            - rule: '!(has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.kl)) || !(has(self.algorithm)
                && has(self.algorithm.name) && self.algorithm.name == ''sft'')'
              message: algorithm.loss.kl applies only to algorithms other than sft
            - rule: '!(has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.entropy)) || !(has(self.algorithm)
                && has(self.algorithm.name) && self.algorithm.name == ''sft'')'
              message: algorithm.loss.entropy applies only to algorithms other than sft
            - rule: '!(has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.function)) || !(has(self.algorithm)
                && has(self.algorithm.name) && self.algorithm.name == ''sft'')'
              message: algorithm.loss.function applies only to algorithms other than sft
            - rule: '!(has(self.trainer) && has(self.trainer.routingReplay)) || !(has(self.algorithm) && has(self.algorithm.name)
                && self.algorithm.name == ''sft'')'
              message: trainer.routingReplay applies only to algorithms other than sft
            - rule: '!(has(self.inference)) || !((has(self.algorithm) && has(self.algorithm.name) && self.algorithm.name ==
                ''sft'') && !has(self.from) && has(self.environments) && !self.environments.exists(e, has(e.text) || has(e.agent)
                || has(e.dataset) && has(e.dataset.rewards)))'
              message: inference applies only to a job that samples, as sft does for rewards
            - rule: '!(has(self.sampling)) || !((has(self.algorithm) && has(self.algorithm.name) && self.algorithm.name ==
                ''sft'') && !has(self.from) && has(self.environments) && !self.environments.exists(e, has(e.text) || has(e.agent)
                || has(e.dataset) && has(e.dataset.rewards)))'
              message: sampling applies only to a job that samples, as sft does for rewards
            - rule: '!(has(self.evaluation) && has(self.evaluation.samples)) || !((has(self.algorithm) && has(self.algorithm.name)
                && self.algorithm.name == ''sft'') && !has(self.from) && has(self.environments) && !self.environments.exists(e,
                has(e.text) || has(e.agent) || has(e.dataset) && has(e.dataset.rewards)))'
              message: evaluation.samples applies only to a job that samples, as sft does for rewards
            - rule: '!(has(self.evaluation) && has(self.evaluation.sampling)) || !((has(self.algorithm) && has(self.algorithm.name)
                && self.algorithm.name == ''sft'') && !has(self.from) && has(self.environments) && !self.environments.exists(e,
                has(e.text) || has(e.agent) || has(e.dataset) && has(e.dataset.rewards)))'
              message: evaluation.sampling applies only to a job that samples, as sft does for rewards
            - rule: '!has(self.rewardModels) || self.rewardModels.all(a, self.rewardModels.exists_one(b, a.id == b.id))'
              message: each entry of rewardModels needs a different id
            - rule: '!has(self.environments) || self.environments.all(e, !has(e.dataset) || !has(e.dataset.rewards) || e.dataset.rewards.all(r,
                !has(r.model) || has(self.rewardModels) && self.rewardModels.exists(m, m.id == r.model)))'
              message: a reward's model must be the id of an entry of rewardModels, which is never inherited through from
            - rule: has(self.from) || !has(self.rewardModels) || has(self.environments) && self.rewardModels.all(m, self.environments.exists(e,
                has(e.dataset) && has(e.dataset.rewards) && e.dataset.rewards.exists(r, has(r.model) && r.model == m.id)))
              message: 'an entry of rewardModels would hold pods for nothing: give its id as a reward''s model, or remove
                it'
            - rule: has(self.from) || has(self.model) || !(has(self.environments) && self.environments.exists(e, has(e.dataset)
                || has(e.text) || has(e.agent) || has(e.episodes)))
              message: model is required, unless it comes from the checkpoint in spec.from
            - rule: self.mode != 'rollout' || !(has(self.environments) && self.environments.exists(e, has(e.gymnasium) ||
                has(e.pettingzoo)))
              message: mode rollout applies only to a language model
            - rule: self.mode != 'rollout' || !has(self.from)
              message: 'mode rollout has no trainer to read a checkpoint: remove from, and use that run''s export as the model'
            - rule: 'self.mode != ''train'' || !has(self.algorithm) || !has(self.algorithm.groupSize) || self.algorithm.groupSize
                > 1 || (has(self.algorithm.name) ? self.algorithm.name : ''grpo'') in [''ppo'', ''reinforcePlusPlus'', ''distill'']
                || (has(self.algorithm.advantage) && has(self.algorithm.advantage.function)) || !((has(self.algorithm.advantage)
                && has(self.algorithm.advantage.baseline) ? self.algorithm.advantage.baseline : ''group'') in [''group'',
                ''leaveOneOut''])'
              message: 'algorithm: with a groupSize of 1 every advantage would be zero, as a reply is compared with its group:
                use 2 or more, or another advantage.baseline'
            - rule: 'self.mode != ''train'' || !has(self.algorithm) || !has(self.algorithm.groupSize) || !has(self.algorithm.groupsPerStep)
                || self.algorithm.groupSize * self.algorithm.groupsPerStep > 1 || (has(self.algorithm.name) ? self.algorithm.name
                : ''grpo'') in [''ppo'', ''distill''] || (has(self.algorithm.advantage) && has(self.algorithm.advantage.baseline)
                ? self.algorithm.advantage.baseline : ''group'') == ''none'''
              message: 'algorithm: with one episode per step every advantage would be zero, as there is no other episode to
                compare it with'
            - rule: self.mode != 'train' || !has(self.sampling) || !has(self.sampling.temperature) || self.sampling.temperature
                > 0.0
              message: 'at sampling.temperature 0 a group''s episodes are all identical, so nothing can be learned: use more
                than 0'
            - rule: self.mode != 'train' || !has(self.sampling) || !has(self.sampling.topK) || self.sampling.topK > 1
              message: 'with sampling.topK 1 a group''s episodes are all identical, so nothing can be learned: use 2 or more'
            - rule: '!has(self.sampling) || !has(self.sampling.maxNewTokens) || !has(self.model) || !has(self.model.maxLength)
                || self.sampling.maxNewTokens < self.model.maxLength'
              message: 'sampling.maxNewTokens leaves no room for a prompt within model.maxLength: lower it, or raise maxLength'
            - rule: has(self.from) || self.mode == 'evaluate' || !has(self.environments) || self.environments.exists(e, e.weight
                > 0.0)
              message: every environment has weight 0, so there is nothing to train on
            - rule: '!has(self.environments) || self.environments.all(a, self.environments.exists_one(b, a.name == b.name))'
              message: each environment needs a different name
            - rule: has(self.from) || !has(self.model) || !has(self.model.toolParser) || !has(self.environments) || self.environments.exists(e,
                has(e.dataset) && has(e.dataset.tools) || has(e.agent) && has(e.agent.command) || has(e.text) && has(e.text.openenv)
                || has(e.episodes))
              message: model.toolParser applies only to a dataset with tools, an agent with a command, openenv, or episodes
            - rule: has(self.from) || !has(self.sandboxes) || has(self.entrypoint) && has(self.entrypoint.sandbox) || has(self.environments)
                && self.environments.exists(e, has(e.agent) || has(e.text) && (has(e.text.sandbox) || has(e.text.openenv))
                || has(e.dataset) && has(e.dataset.rewards) && e.dataset.rewards.exists(r, has(r.name) && r.name == 'code'))
              message: sandboxes applies only to an agent, a text environment or entrypoint with a sandbox, or the code reward
            - rule: '!has(self.inference) || !has(self.inference.gpuMemoryUtilization) || self.inference.gpus > 0 || (has(self.trainer)
                && self.trainer.gpus > 0)'
              message: inference.gpuMemoryUtilization applies only to a job with GPUs
            - rule: '!has(self.inference) || has(self.entrypoint) || !(has(self.inference) && has(self.inference.colocate)
                ? self.inference.colocate : (has(self.trainer) ? self.trainer.gpus : 0) > 0 && (!has(self.inference) || self.inference.gpus
                == 0)) || (self.inference.replicas == 1 && !has(self.inference.resources) && !has(self.inference.pod))'
              message: 'colocated engines share the trainer''s pods: set inference.gpus, or remove inference.replicas, resources
                and pod'
            - rule: '(has(self.inference) && has(self.inference.colocate) ? self.inference.colocate : (has(self.trainer) ?
                self.trainer.gpus : 0) > 0 && (!has(self.inference) || self.inference.gpus == 0)) || (has(self.trainer) ?
                self.trainer.gpus : 0) == 0 || self.inference.gpus > 0'
              message: 'with inference.colocate false the engines need GPUs of their own: set inference.gpus'
            - rule: '!has(self.algorithm) || !has(self.algorithm.maxStaleness) || self.algorithm.maxStaleness == 0 || !(has(self.inference)
                && has(self.inference.colocate) ? self.inference.colocate : (has(self.trainer) ? self.trainer.gpus : 0) >
                0 && (!has(self.inference) || self.inference.gpus == 0))'
              message: 'colocated engines take turns with the trainer, so they cannot run ahead of it: remove algorithm.maxStaleness,
                or set inference.gpus'
            - rule: '!has(self.inference) || self.inference.tensorParallel == 1 || [self.inference.gpus > 0 ? self.inference.gpus
                : (has(self.trainer) ? self.trainer.gpus : 0)].all(gpus, gpus > 0 && gpus % self.inference.tensorParallel
                == 0)'
              message: inference.tensorParallel must divide gpus, as an engine's GPUs are all in one pod
            - rule: '!has(self.algorithm) || !has(self.algorithm.critic) || !has(self.algorithm.critic.warmupSteps) || self.mode
                == ''evaluate'' || !has(self.steps) || self.algorithm.critic.warmupSteps < self.steps'
              message: with algorithm.critic.warmupSteps as high as steps, the model would never learn
            - rule: '[self.?mode.orValue("train")] == [oldSelf.?mode.orValue("train")]'
              message: 'spec.mode cannot be edited: revert the edit, or create a job with a new name. With spec.from, it can
                start from this job''s checkpoint'
            - rule: '[self.?seed.orValue(0)] == [oldSelf.?seed.orValue(0)]'
              message: 'spec.seed cannot be edited: revert the edit, or create a job with a new name. With spec.from, it can
                start from this job''s checkpoint'
            - rule: '[self.?from] == [oldSelf.?from]'
              message: 'spec.from cannot be edited: revert the edit, or create a job with a new name. With spec.from, it can
                start from this job''s checkpoint'
            - rule: '[self.?model.hasValue()] == [oldSelf.?model.hasValue()]'
              message: 'spec.model cannot be edited: revert the edit, or create a job with a new name. With spec.from, it
                can start from this job''s checkpoint'
            - rule: '[self.?model.?revision] == [oldSelf.?model.?revision]'
              message: 'spec.model.revision cannot be edited: revert the edit, or create a job with a new name. With spec.from,
                it can start from this job''s checkpoint'
            - rule: '[self.?model.?maxLength] == [oldSelf.?model.?maxLength]'
              message: 'spec.model.maxLength cannot be edited: revert the edit, or create a job with a new name. With spec.from,
                it can start from this job''s checkpoint'
            - rule: '[self.?model.?lora.hasValue()] == [oldSelf.?model.?lora.hasValue()]'
              message: 'spec.model.lora cannot be edited: revert the edit, or create a job with a new name. With spec.from,
                it can start from this job''s checkpoint'
            - rule: '[self.?model.?lora.?rank.orValue(16)] == [oldSelf.?model.?lora.?rank.orValue(16)]'
              message: 'spec.model.lora.rank cannot be edited: revert the edit, or create a job with a new name. With spec.from,
                it can start from this job''s checkpoint'
            - rule: '[self.?model.?lora.?alpha.orValue(32)] == [oldSelf.?model.?lora.?alpha.orValue(32)]'
              message: 'spec.model.lora.alpha cannot be edited: revert the edit, or create a job with a new name. With spec.from,
                it can start from this job''s checkpoint'
            - rule: '[self.?model.?lora.?targetModules] == [oldSelf.?model.?lora.?targetModules]'
              message: 'spec.model.lora.targetModules cannot be edited: revert the edit, or create a job with a new name.
                With spec.from, it can start from this job''s checkpoint'
            - rule: '[self.?model.?lora.?adapter] == [oldSelf.?model.?lora.?adapter]'
              message: 'spec.model.lora.adapter cannot be edited: revert the edit, or create a job with a new name. With spec.from,
                it can start from this job''s checkpoint'
            - rule: '[self.?model.?configOverrides] == [oldSelf.?model.?configOverrides]'
              message: 'spec.model.configOverrides cannot be edited: revert the edit, or create a job with a new name. With
                spec.from, it can start from this job''s checkpoint'
            - rule: '[self.?model.?chatTemplate] == [oldSelf.?model.?chatTemplate]'
              message: 'spec.model.chatTemplate cannot be edited: revert the edit, or create a job with a new name. With spec.from,
                it can start from this job''s checkpoint'
            - rule: '[self.?model.?chatTemplateArgs] == [oldSelf.?model.?chatTemplateArgs]'
              message: 'spec.model.chatTemplateArgs cannot be edited: revert the edit, or create a job with a new name. With
                spec.from, it can start from this job''s checkpoint'
            - rule: '[self.?model.?toolParser] == [oldSelf.?model.?toolParser]'
              message: 'spec.model.toolParser cannot be edited: revert the edit, or create a job with a new name. With spec.from,
                it can start from this job''s checkpoint'
            - rule: '[self.?model.?trustRemoteCode.orValue(false)] == [oldSelf.?model.?trustRemoteCode.orValue(false)]'
              message: 'spec.model.trustRemoteCode cannot be edited: revert the edit, or create a job with a new name. With
                spec.from, it can start from this job''s checkpoint'
            - rule: '[self.?model.?trainTower] == [oldSelf.?model.?trainTower]'
              message: 'spec.model.trainTower cannot be edited: revert the edit, or create a job with a new name. With spec.from,
                it can start from this job''s checkpoint'
            - rule: '[self.?model.?processorOverrides] == [oldSelf.?model.?processorOverrides]'
              message: 'spec.model.processorOverrides cannot be edited: revert the edit, or create a job with a new name.
                With spec.from, it can start from this job''s checkpoint'
            - rule: ([self.?rewardModels.hasValue()] == [oldSelf.?rewardModels.hasValue()] && (!self.?rewardModels.hasValue()
                || ([self.rewardModels.map(item, item.?revision)] == [oldSelf.rewardModels.map(item, item.?revision)] && [self.rewardModels.map(item,
                item.?trustRemoteCode)] == [oldSelf.rewardModels.map(item, item.?trustRemoteCode)] && [self.rewardModels.map(item,
                item.?id)] == [oldSelf.rewardModels.map(item, item.?id)] && [self.rewardModels.map(item, item.?maxLength)]
                == [oldSelf.rewardModels.map(item, item.?maxLength)])))
              message: 'spec.rewardModels cannot be edited: revert the edit, or create a job with a new name. With spec.from,
                it can start from this job''s checkpoint'
            - rule: '[self.?network] == [oldSelf.?network]'
              message: 'spec.network cannot be edited: revert the edit, or create a job with a new name. With spec.from, it
                can start from this job''s checkpoint'
            - rule: '[self.?algorithm.?name] == [oldSelf.?algorithm.?name]'
              message: 'spec.algorithm.name cannot be edited: revert the edit, or create a job with a new name. With spec.from,
                it can start from this job''s checkpoint'
            - rule: '[self.?algorithm.?weightDecay] == [oldSelf.?algorithm.?weightDecay]'
              message: 'spec.algorithm.weightDecay cannot be edited: revert the edit, or create a job with a new name. With
                spec.from, it can start from this job''s checkpoint'
            - rule: '[self.?algorithm.?groupSize] == [oldSelf.?algorithm.?groupSize]'
              message: 'spec.algorithm.groupSize cannot be edited: revert the edit, or create a job with a new name. With
                spec.from, it can start from this job''s checkpoint'
            - rule: '[self.?algorithm.?groupsPerStep] == [oldSelf.?algorithm.?groupsPerStep]'
              message: 'spec.algorithm.groupsPerStep cannot be edited: revert the edit, or create a job with a new name. With
                spec.from, it can start from this job''s checkpoint'
            - rule: '[self.?algorithm.?maxRefills] == [oldSelf.?algorithm.?maxRefills]'
              message: 'spec.algorithm.maxRefills cannot be edited: revert the edit, or create a job with a new name. With
                spec.from, it can start from this job''s checkpoint'
            - rule: '[self.?algorithm.?epochs] == [oldSelf.?algorithm.?epochs]'
              message: 'spec.algorithm.epochs cannot be edited: revert the edit, or create a job with a new name. With spec.from,
                it can start from this job''s checkpoint'
            - rule: '[self.?algorithm.?minibatches] == [oldSelf.?algorithm.?minibatches]'
              message: 'spec.algorithm.minibatches cannot be edited: revert the edit, or create a job with a new name. With
                spec.from, it can start from this job''s checkpoint'
            - rule: '[self.?algorithm.?transitionsPerStep] == [oldSelf.?algorithm.?transitionsPerStep]'
              message: 'spec.algorithm.transitionsPerStep cannot be edited: revert the edit, or create a job with a new name.
                With spec.from, it can start from this job''s checkpoint'
            - rule: '[self.?algorithm.?normalizeRewards] == [oldSelf.?algorithm.?normalizeRewards]'
              message: 'spec.algorithm.normalizeRewards cannot be edited: revert the edit, or create a job with a new name.
                With spec.from, it can start from this job''s checkpoint'
            - rule: '[self.?algorithm.?advantage] == [oldSelf.?algorithm.?advantage]'
              message: 'spec.algorithm.advantage cannot be edited: revert the edit, or create a job with a new name. With
                spec.from, it can start from this job''s checkpoint'
            - rule: '[self.?algorithm.?loss] == [oldSelf.?algorithm.?loss]'
              message: 'spec.algorithm.loss cannot be edited: revert the edit, or create a job with a new name. With spec.from,
                it can start from this job''s checkpoint'
            - rule: '[self.?algorithm.?critic.?clip] == [oldSelf.?algorithm.?critic.?clip]'
              message: 'spec.algorithm.critic.clip cannot be edited: revert the edit, or create a job with a new name. With
                spec.from, it can start from this job''s checkpoint'
            - rule: '[self.?algorithm.?critic.?warmupSteps] == [oldSelf.?algorithm.?critic.?warmupSteps]'
              message: 'spec.algorithm.critic.warmupSteps cannot be edited: revert the edit, or create a job with a new name.
                With spec.from, it can start from this job''s checkpoint'
            - rule: '[self.?teacher.hasValue()] == [oldSelf.?teacher.hasValue()]'
              message: 'spec.teacher cannot be edited: revert the edit, or create a job with a new name. With spec.from, it
                can start from this job''s checkpoint'
            - rule: '[self.?teacher.?revision] == [oldSelf.?teacher.?revision]'
              message: 'spec.teacher.revision cannot be edited: revert the edit, or create a job with a new name. With spec.from,
                it can start from this job''s checkpoint'
            - rule: '[self.?teacher.?trustRemoteCode.orValue(false)] == [oldSelf.?teacher.?trustRemoteCode.orValue(false)]'
              message: 'spec.teacher.trustRemoteCode cannot be edited: revert the edit, or create a job with a new name. With
                spec.from, it can start from this job''s checkpoint'
            - rule: '[self.?sampling] == [oldSelf.?sampling]'
              message: 'spec.sampling cannot be edited: revert the edit, or create a job with a new name. With spec.from,
                it can start from this job''s checkpoint'
            - rule: '[self.?code.hasValue()] == [oldSelf.?code.hasValue()]'
              message: 'spec.code cannot be edited: revert the edit, or create a job with a new name. With spec.from, it can
                start from this job''s checkpoint'
            - rule: '[self.?code.?configMap] == [oldSelf.?code.?configMap]'
              message: 'spec.code.configMap cannot be edited: revert the edit, or create a job with a new name. With spec.from,
                it can start from this job''s checkpoint'
            - rule: '[self.?code.?requirements] == [oldSelf.?code.?requirements]'
              message: 'spec.code.requirements cannot be edited: revert the edit, or create a job with a new name. With spec.from,
                it can start from this job''s checkpoint'
            - rule: '[self.?entrypoint] == [oldSelf.?entrypoint]'
              message: 'spec.entrypoint cannot be edited: revert the edit, or create a job with a new name. With spec.from,
                it can start from this job''s checkpoint'
            - rule: (!has(oldSelf.environments) || oldSelf.environments.all(e, e.weight == 0.0 || (has(self.environments)
                && self.environments.exists(o, o.name == e.name)))) && (!has(self.environments) || self.environments.all(e,
                e.weight == 0.0 || (has(oldSelf.environments) && oldSelf.environments.exists(o, o.name == e.name))))
              message: 'only environments with weight 0 can be added to or removed from spec.environments: revert the edit,
                or create a job with a new name. With spec.from, it can start from this job''s checkpoint'
          status:
            description: The observed state of a job.
            properties:
              step:
                description: The last finished step.
                maximum: 9007199254740992
                minimum: 0
                type: integer
              lastStepTime:
                format: date-time
                type: string
                description: The time at which the last step finished.
              reward:
                type: number
                description: The mean episode reward of the last step, or the held-out reward in mode `evaluate`.
              loss:
                type: number
                description: The training loss of the last step, in a job that does not train on rewards.
              trend:
                description: A summary of the run's reward curve and speed so far.
                properties:
                  rewards:
                    description: The training reward curve, as the mean rewards of up to 40 equal ranges of steps.
                    items:
                      type: number
                    maxItems: 40
                    type: array
                  losses:
                    description: The same for the training loss, in a job that does not train on rewards.
                    items:
                      type: number
                    maxItems: 40
                    type: array
                  secondsPerStep:
                    description: The mean duration of recent steps in seconds, including evaluations and saves.
                    minimum: 0
                    type: number
                  trainerIdle:
                    maximum: 1
                    minimum: 0
                    type: number
                    description: The fraction of the total step time in which the trainer was neither training nor sending
                      weights.
                  enginesIdle:
                    maximum: 1
                    minimum: 0
                    type: number
                    description: The fraction of the total step time in which an engine had no requests, averaged over the
                      engines.
                required:
                - secondsPerStep
                type: object
              evaluation:
                description: The results of evaluations on held-out tasks.
                properties:
                  first:
                    description: The run's first evaluation, which is normally the one before training.
                    properties:
                      reward:
                        type: number
                        description: The mean reward, unless the tasks have no rewards. Each faulted episode counts as 0,
                          or as the lowest reward in its environment if that is negative.
                      loss:
                        type: number
                        description: For sft, the mean cross-entropy of the tokens in the tasks' own replies.
                      scored:
                        description: The number of episodes that received a reward.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      faulted:
                        description: The number of episodes in which your code failed.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      lost:
                        description: The number of episodes that are left out of the reward because the infrastructure, such
                          as a sandbox or a judge, failed every time they were run.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      passAt:
                        maxProperties: 32
                        type: object
                        description: pass@k for each k, if success is defined for the tasks.
                        additionalProperties:
                          type: number
                      step:
                        description: The step after which the evaluation ran. 0 means before training.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      metric:
                        type: number
                        description: The value of `evaluation.metric`, if the metric is not the reward. A loss is negated,
                          so that higher is better.
                      benchmarks:
                        maxProperties: 64
                        type: object
                        description: The result of each environment with weight 0. These environments do not count towards
                          the overall reward and pass@k.
                        additionalProperties:
                          description: The result of evaluating on a set of held-out tasks.
                          properties:
                            reward:
                              type: number
                              description: The mean reward, unless the tasks have no rewards. Each faulted episode counts
                                as 0, or as the lowest reward in its environment if that is negative.
                            loss:
                              type: number
                              description: For sft, the mean cross-entropy of the tokens in the tasks' own replies.
                            scored:
                              description: The number of episodes that received a reward.
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            faulted:
                              description: The number of episodes in which your code failed.
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            lost:
                              description: The number of episodes that are left out of the reward because the infrastructure,
                                such as a sandbox or a judge, failed every time they were run.
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            passAt:
                              maxProperties: 32
                              type: object
                              description: pass@k for each k, if success is defined for the tasks.
                              additionalProperties:
                                type: number
                          required: &id005
                          - scored
                          - faulted
                          type: object
                    required: &id006
                    - scored
                    - faulted
                    - step
                    type: object
                  last:
                    description: The most recent evaluation.
                    properties:
                      reward:
                        type: number
                        description: The mean reward, unless the tasks have no rewards. Each faulted episode counts as 0,
                          or as the lowest reward in its environment if that is negative.
                      loss:
                        type: number
                        description: For sft, the mean cross-entropy of the tokens in the tasks' own replies.
                      scored:
                        description: The number of episodes that received a reward.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      faulted:
                        description: The number of episodes in which your code failed.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      lost:
                        description: The number of episodes that are left out of the reward because the infrastructure, such
                          as a sandbox or a judge, failed every time they were run.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      passAt:
                        maxProperties: 32
                        type: object
                        description: pass@k for each k, if success is defined for the tasks.
                        additionalProperties:
                          type: number
                      step:
                        description: The step after which the evaluation ran. 0 means before training.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      metric:
                        type: number
                        description: The value of `evaluation.metric`, if the metric is not the reward. A loss is negated,
                          so that higher is better.
                      benchmarks:
                        maxProperties: 64
                        type: object
                        description: The result of each environment with weight 0. These environments do not count towards
                          the overall reward and pass@k.
                        additionalProperties:
                          description: The result of evaluating on a set of held-out tasks.
                          properties:
                            reward:
                              type: number
                              description: The mean reward, unless the tasks have no rewards. Each faulted episode counts
                                as 0, or as the lowest reward in its environment if that is negative.
                            loss:
                              type: number
                              description: For sft, the mean cross-entropy of the tokens in the tasks' own replies.
                            scored:
                              description: The number of episodes that received a reward.
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            faulted:
                              description: The number of episodes in which your code failed.
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            lost:
                              description: The number of episodes that are left out of the reward because the infrastructure,
                                such as a sandbox or a judge, failed every time they were run.
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            passAt:
                              maxProperties: 32
                              type: object
                              description: pass@k for each k, if success is defined for the tasks.
                              additionalProperties:
                                type: number
                          required: *id005
                          type: object
                    required: *id006
                    type: object
                  best:
                    description: The earliest evaluation with the highest `evaluation.metric`. It ignores evaluations that
                      have `lost` episodes, and those from before an edit that changed how the run is scored.
                    properties:
                      reward:
                        type: number
                        description: The mean reward, unless the tasks have no rewards. Each faulted episode counts as 0,
                          or as the lowest reward in its environment if that is negative.
                      loss:
                        type: number
                        description: For sft, the mean cross-entropy of the tokens in the tasks' own replies.
                      scored:
                        description: The number of episodes that received a reward.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      faulted:
                        description: The number of episodes in which your code failed.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      lost:
                        description: The number of episodes that are left out of the reward because the infrastructure, such
                          as a sandbox or a judge, failed every time they were run.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      passAt:
                        maxProperties: 32
                        type: object
                        description: pass@k for each k, if success is defined for the tasks.
                        additionalProperties:
                          type: number
                      step:
                        description: The step after which the evaluation ran. 0 means before training.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      metric:
                        type: number
                        description: The value of `evaluation.metric`, if the metric is not the reward. A loss is negated,
                          so that higher is better.
                      benchmarks:
                        maxProperties: 64
                        type: object
                        description: The result of each environment with weight 0. These environments do not count towards
                          the overall reward and pass@k.
                        additionalProperties:
                          description: The result of evaluating on a set of held-out tasks.
                          properties:
                            reward:
                              type: number
                              description: The mean reward, unless the tasks have no rewards. Each faulted episode counts
                                as 0, or as the lowest reward in its environment if that is negative.
                            loss:
                              type: number
                              description: For sft, the mean cross-entropy of the tokens in the tasks' own replies.
                            scored:
                              description: The number of episodes that received a reward.
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            faulted:
                              description: The number of episodes in which your code failed.
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            lost:
                              description: The number of episodes that are left out of the reward because the infrastructure,
                                such as a sandbox or a judge, failed every time they were run.
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            passAt:
                              maxProperties: 32
                              type: object
                              description: pass@k for each k, if success is defined for the tasks.
                              additionalProperties:
                                type: number
                          required: *id005
                          type: object
                    required: *id006
                    type: object
                required:
                - first
                - last
                type: object
              checkpoint:
                description: The run's latest and best checkpoints.
                properties:
                  latest:
                    description: The newest checkpoint.
                    properties:
                      step:
                        description: The last step that the checkpoint includes.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      uri:
                        description: The checkpoint's location, as a path, pvc://CLAIM/PATH or s3://BUCKET/PATH.
                        maxLength: 4096
                        type: string
                    required: &id007
                    - step
                    - uri
                    type: object
                  best:
                    description: The checkpoint with the best evaluation.
                    properties:
                      step:
                        description: The last step that the checkpoint includes.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      uri:
                        description: The checkpoint's location, as a path, pvc://CLAIM/PATH or s3://BUCKET/PATH.
                        maxLength: 4096
                        type: string
                    required: *id007
                    type: object
                required:
                - latest
                type: object
              changes:
                description: The last five edits to fields of the spec, oldest first. The run folder's run.json lists all
                  of them.
                items:
                  description: A field of the spec that was edited during the run.
                  properties:
                    step:
                      description: The last step that used the old value.
                      maximum: 9007199254740992
                      minimum: 0
                      type: integer
                    field:
                      description: The field's path in the spec. Environments are identified by name.
                      maxLength: 80
                      type: string
                    old:
                      description: The old value, shortened.
                      maxLength: 32
                      type: string
                    new:
                      description: The new value, shortened.
                      maxLength: 32
                      type: string
                  required:
                  - step
                  - field
                  - old
                  - new
                  type: object
                maxItems: 5
                type: array
              suspectTasks:
                description: The tasks whose rewards the audit has found untrustworthy, if there are any.
                properties:
                  count:
                    description: The number of such tasks.
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  setAside:
                    description: The number of them that are no longer trained on.
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  latest:
                    description: Up to ten of the tasks that were found last, oldest first. The run folder's suspects.jsonl
                      lists all of them.
                    items:
                      description: A task whose reward the audit has found untrustworthy.
                      properties:
                        environment:
                          description: The name of the task's environment.
                          maxLength: 128
                          type: string
                        task:
                          description: The task's name, shortened.
                          maxLength: 128
                          type: string
                        cause:
                          description: 'The first finding about the task: `flaky`, `notReproduced` or `tampered`.'
                          maxLength: 63
                          type: string
                        step:
                          description: The step at which that finding was reported.
                          maximum: 9007199254740992
                          minimum: 0
                          type: integer
                        heldOut:
                          description: Whether the task is held out. It then stays in the evaluation, so that scores remain
                            comparable.
                          type: boolean
                      required:
                      - environment
                      - task
                      - cause
                      - step
                      type: object
                    maxItems: 10
                    type: array
                required:
                - count
                - setAside
                - latest
                type: object
              export:
                maxLength: 4096
                type: string
                description: The location of the trained model once the job has succeeded, as a path, pvc://CLAIM/PATH or
                  s3://BUCKET/PATH.
              phase:
                description: The job's phase. `Running` means that the current attempt has finished a step. `Succeeded` means
                  that the job has done all its work and stored the results.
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
              reason:
                type: string
                description: A one-word, machine-readable reason for the phase.
              message:
                type: string
                description: A human-readable explanation of the cause, and of what to do about it.
              restarts:
                description: 'The number of times that a training attempt has ended for another to follow: after a failure,
                  an eviction, a suspension or an edit. Retries of the preflight do not count.'
                type: integer
              summary:
                description: Preformatted values for the columns of `kubectl get`.
                properties:
                  step:
                    description: The last finished step, out of the total.
                    type: string
                  reward:
                    type: string
                    description: The last step's reward, rounded.
                  heldOutLoss:
                    type: string
                    description: For sft, the loss in the latest evaluation, rounded.
                required:
                - step
                type: object
              startTime:
                format: date-time
                type: string
                description: The time at which the job started, was last resumed, or was last admitted by Kueue. It is not
                  set while the job is suspended or queued.
              completionTime:
                format: date-time
                type: string
                description: The time at which the job succeeded or failed.
              resolved:
                description: The defaults that the preflight resolved and the inputs that it found. Every attempt uses these
                  values, until an edit runs the preflight again.
                properties:
                  engine:
                    enum: &id009
                    - vllm
                    - transformers
                    type: string
                    description: For a language model, the inference engine. An sft job without rewards has none.
                  zero:
                    description: For a language model, the ZeRO stage.
                    type: integer
                  maxLength:
                    description: The value of `model.maxLength`.
                    type: integer
                  maxNewTokens:
                    description: The value of `sampling.maxNewTokens`.
                    type: integer
                  parameters:
                    description: The number of parameters in the model.
                    type: integer
                  trainedParameters:
                    description: The number of parameters that the optimizer updates, including those of adapters and the
                      critic.
                    type: integer
                  needs:
                    description: 'The estimated resource use of one pod of each worker group: `trainer`, `inference`, `rollout`,
                      or a key of `frozenModels`. The pods request this much memory and disk, unless the spec sets their resources
                      or the Helm chart''s defaults are higher.'
                    type: object
                    additionalProperties:
                      description: The preflight's estimate of the resources that one pod uses.
                      properties:
                        gpuMib:
                          description: The memory needed on each of the pod's GPUs, in MiB.
                          type: integer
                        memoryMib:
                          description: The host memory needed, in MiB.
                          type: integer
                        diskMib:
                          description: The disk space needed for the model's files, in MiB, unless they are on a volume.
                          type: integer
                      required: &id010
                      - memoryMib
                      type: object
                  lora:
                    description: With `model.lora`, the layers that are adapted.
                    properties:
                      targetModules:
                        description: The names of the linear layers.
                        items:
                          type: string
                        type: array
                      layers:
                        description: The number of adapted layers.
                        type: integer
                      experts:
                        description: Whether fused experts are adapted too, because the adapter or checkpoint that the job
                          goes on from has them.
                        type: boolean
                      merge:
                        description: The value of `model.lora.merge`.
                        type: boolean
                    required: &id011
                    - targetModules
                    type: object
                  readsImages:
                    description: Whether the job loads the model's vision tower, and so takes images.
                    type: boolean
                  revision:
                    type: string
                    description: The model's commit on the Hugging Face Hub.
                  frozenModels:
                    description: 'The job''s other models: each reward model as `reward-ID`, and the teacher as `teacher`.'
                    type: object
                    additionalProperties:
                      description: The files of a reward model or a teacher.
                      properties:
                        name:
                          description: The model's name, as the spec gives it.
                          type: string
                        requestedRevision:
                          type: string
                          description: The `revision` that the spec gives.
                        revision:
                          type: string
                          description: The model's commit on the Hugging Face Hub.
                        digest:
                          description: A hash of the model's files or Hub commit.
                          type: string
                        trustRemoteCode:
                          description: The value of the model's `trustRemoteCode`.
                          type: boolean
                      required: &id012
                      - name
                      - digest
                      type: object
                  modelCache:
                    description: The model cache, if the job uses one.
                    properties:
                      claim:
                        description: The PersistentVolumeClaim that holds the cache.
                        type: string
                      model:
                        type: string
                        description: The model's id on the Hugging Face Hub, unless it is a folder.
                      adapter:
                        type: string
                        description: The id of `model.lora.adapter`, if that is on the Hub.
                      adapterRevision:
                        type: string
                        description: That adapter's commit.
                      sizeBytes:
                        description: The size of the job's files in the cache, with any dequantised copy.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      memoryMib:
                        description: The additional memory that the download pod requests in order to dequantise the model,
                          in MiB.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      fallbackDiskMib:
                        type: object
                        description: The disk that each role would need without the cache, in MiB. It is set if the job has
                          not named the cache, and so goes on without it if the download fails.
                        additionalProperties:
                          maximum: 9007199254740992
                          minimum: 0
                          type: integer
                      filled:
                        description: Whether the files are in the cache. Until they are, the job takes no GPUs.
                        type: boolean
                    required: &id013
                    - claim
                    - sizeBytes
                    type: object
                  modelCacheSkipped:
                    type: string
                    description: Why the job does not use the cache that it would by default, if that is full or could not
                      be filled.
                  modelDigest:
                    description: A hash of the model's files or Hub commit. For Gymnasium, it is a hash of the network's architecture.
                    type: string
                  codeDigest:
                    type: string
                    description: A hash of your code.
                  requirements:
                    description: The packages that `code.requirements` adds to those in the image, each pinned to one version.
                    items:
                      type: string
                    type: array
                  dataDigests:
                    description: A hash of each environment's tasks, or for Gymnasium of its observation and action spaces.
                    items:
                      type: string
                    type: array
                  rules:
                    description: The version of the data loading rules that the run started with. The run keeps this version,
                      so that an upgrade does not change its tasks.
                    type: integer
                  withoutSuccess:
                    description: The environments that have no pass@k, because the preflight found that their only reward
                      does not check the answer.
                    items:
                      type: string
                    type: array
                  paused:
                    description: The environments that now have weight 0 but were trained on earlier. Unlike a benchmark,
                      such an environment is evaluated only on the tasks that were held out from its training.
                    items:
                      type: string
                    type: array
                  toolTokens:
                    description: The number of tokens that tool definitions add to each environment's prompts, if any environment
                      has tools.
                    items:
                      type: integer
                    type: array
                  lossArguments:
                    description: Those of `token_ids`, `teacher_log_probs` and `reference_log_probs` that `algorithm.loss.function`
                      takes.
                    items:
                      type: string
                    type: array
                  origin:
                    description: The checkpoint that `spec.from` resolved to.
                    properties:
                      step:
                        description: The last step that the checkpoint includes.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      uri:
                        description: The checkpoint's location, as a path, pvc://CLAIM/PATH or s3://BUCKET/PATH.
                        maxLength: 4096
                        type: string
                    required: *id007
                    type: object
                  image:
                    type: string
                    description: The image that the preflight ran in, pinned by its digest, if the registry provided one.
                      Later pods with the same image use this digest, even if the tag moves.
                  movablePorts:
                    description: Whether the driver in that image can listen on other ports than its default ones, as it should
                      with hostNetwork.
                    type: boolean
                  ranksUseStorage:
                    description: Whether the trainer's pods should mount a ReadWriteMany claim, because the ranks in that
                      image can write and read checkpoints there. The operator clears it if a trainer pod cannot start. See
                      `spec.trainer.mountStorage`.
                    type: boolean
                required: &id014
                - parameters
                - trainedParameters
                - modelDigest
                - dataDigests
                type: object
              attempt:
                description: The operator's state for the current attempt.
                properties:
                  number:
                    description: The attempt's number, starting at 1. Training keeps the number of the attempt that passed
                      the preflight, unless an earlier job has already used that number in the same run folder.
                    type: integer
                  edition:
                    type: string
                    description: A hash of the spec that this attempt runs.
                  failures:
                    description: The number of failed attempts that currently count against `backoffLimit`.
                    type: integer
                  fromStep:
                    description: The step of the newest checkpoint when this attempt began.
                    type: integer
                  notBefore:
                    format: date-time
                    type: string
                    description: The earliest time at which this attempt may start, if it follows a failed one.
                  previous:
                    description: The reason why the previous attempt ended.
                    properties:
                      reason:
                        description: The cause, as one machine-readable word.
                        type: string
                      message:
                        description: The cause, as a human-readable sentence.
                        type: string
                    required: &id008
                    - reason
                    - message
                    type: object
                  podUid:
                    type: string
                    description: The UID of the preflight or driver pod, once the operator has observed it.
                  clusterUid:
                    type: string
                    description: The UID of the RayCluster, once the operator has observed it.
                  headUid:
                    type: string
                    description: The UID of the Ray head pod that the driver was started with.
                  admission:
                    description: For a job in a Kueue queue, the admission that allows its RayCluster to create pods.
                    properties:
                      time:
                        description: The time at which the operator observed the admission.
                        format: date-time
                        type: string
                      generation:
                        description: The RayCluster's generation at admission. Every preemption and every admission increases
                          it.
                        type: integer
                    required:
                    - time
                    - generation
                    type: object
                  keptCluster:
                    description: The RayCluster of a preempted attempt. It is reused, so that the job keeps its place in the
                      queue.
                    properties:
                      attempt:
                        description: The number of the attempt that created the RayCluster.
                        type: integer
                      podsUntil:
                        format: date-time
                        type: string
                        description: The creation time of the newest pod that the preemption ended. Ended pods up to this
                          time do not fail the new attempt.
                    required:
                    - attempt
                    type: object
                  evictions:
                    description: The number of earlier attempts that were evicted since the last attempt that saved a checkpoint.
                    type: integer
                  savesEarly:
                    description: Whether this attempt saves extra checkpoints, after 1, 2, 4, 8 and so on of its steps, because
                      an earlier attempt was evicted with unsaved steps or before it had saved any.
                    type: boolean
                  waitingSince:
                    format: date-time
                    type: string
                    description: The time since which one of the attempt's pods has been unable to start.
                type: object
              edit:
                description: An edit to the spec that is being checked, that was refused, or that was applied and has not
                  trained a step yet.
                properties:
                  edition:
                    description: A hash of the edited spec.
                    type: string
                  generation:
                    description: The job's generation when the operator first observed the edit.
                    type: integer
                  refusal:
                    description: The reason why the edit was refused, if it was.
                    properties:
                      reason:
                        description: The cause, as one machine-readable word.
                        type: string
                      message:
                        description: The cause, as a human-readable sentence.
                        type: string
                    required: *id008
                    type: object
                  fallback:
                    description: The state to roll back to if the edited job cannot run. It is set once the edit has been
                      applied.
                    properties:
                      edition:
                        description: A hash of the spec before the edit.
                        type: string
                      resolved:
                        description: The values that the preflight had resolved for that spec.
                        properties:
                          engine:
                            enum: *id009
                            type: string
                            description: For a language model, the inference engine. An sft job without rewards has none.
                          zero:
                            description: For a language model, the ZeRO stage.
                            type: integer
                          maxLength:
                            description: The value of `model.maxLength`.
                            type: integer
                          maxNewTokens:
                            description: The value of `sampling.maxNewTokens`.
                            type: integer
                          parameters:
                            description: The number of parameters in the model.
                            type: integer
                          trainedParameters:
                            description: The number of parameters that the optimizer updates, including those of adapters
                              and the critic.
                            type: integer
                          needs:
                            description: 'The estimated resource use of one pod of each worker group: `trainer`, `inference`,
                              `rollout`, or a key of `frozenModels`. The pods request this much memory and disk, unless the
                              spec sets their resources or the Helm chart''s defaults are higher.'
                            type: object
                            additionalProperties:
                              description: The preflight's estimate of the resources that one pod uses.
                              properties:
                                gpuMib:
                                  description: The memory needed on each of the pod's GPUs, in MiB.
                                  type: integer
                                memoryMib:
                                  description: The host memory needed, in MiB.
                                  type: integer
                                diskMib:
                                  description: The disk space needed for the model's files, in MiB, unless they are on a volume.
                                  type: integer
                              required: *id010
                              type: object
                          lora:
                            description: With `model.lora`, the layers that are adapted.
                            properties:
                              targetModules:
                                description: The names of the linear layers.
                                items:
                                  type: string
                                type: array
                              layers:
                                description: The number of adapted layers.
                                type: integer
                              experts:
                                description: Whether fused experts are adapted too, because the adapter or checkpoint that
                                  the job goes on from has them.
                                type: boolean
                              merge:
                                description: The value of `model.lora.merge`.
                                type: boolean
                            required: *id011
                            type: object
                          readsImages:
                            description: Whether the job loads the model's vision tower, and so takes images.
                            type: boolean
                          revision:
                            type: string
                            description: The model's commit on the Hugging Face Hub.
                          frozenModels:
                            description: 'The job''s other models: each reward model as `reward-ID`, and the teacher as `teacher`.'
                            type: object
                            additionalProperties:
                              description: The files of a reward model or a teacher.
                              properties:
                                name:
                                  description: The model's name, as the spec gives it.
                                  type: string
                                requestedRevision:
                                  type: string
                                  description: The `revision` that the spec gives.
                                revision:
                                  type: string
                                  description: The model's commit on the Hugging Face Hub.
                                digest:
                                  description: A hash of the model's files or Hub commit.
                                  type: string
                                trustRemoteCode:
                                  description: The value of the model's `trustRemoteCode`.
                                  type: boolean
                              required: *id012
                              type: object
                          modelCache:
                            description: The model cache, if the job uses one.
                            properties:
                              claim:
                                description: The PersistentVolumeClaim that holds the cache.
                                type: string
                              model:
                                type: string
                                description: The model's id on the Hugging Face Hub, unless it is a folder.
                              adapter:
                                type: string
                                description: The id of `model.lora.adapter`, if that is on the Hub.
                              adapterRevision:
                                type: string
                                description: That adapter's commit.
                              sizeBytes:
                                description: The size of the job's files in the cache, with any dequantised copy.
                                maximum: 9007199254740992
                                minimum: 0
                                type: integer
                              memoryMib:
                                description: The additional memory that the download pod requests in order to dequantise the
                                  model, in MiB.
                                maximum: 9007199254740992
                                minimum: 0
                                type: integer
                              fallbackDiskMib:
                                type: object
                                description: The disk that each role would need without the cache, in MiB. It is set if the
                                  job has not named the cache, and so goes on without it if the download fails.
                                additionalProperties:
                                  maximum: 9007199254740992
                                  minimum: 0
                                  type: integer
                              filled:
                                description: Whether the files are in the cache. Until they are, the job takes no GPUs.
                                type: boolean
                            required: *id013
                            type: object
                          modelCacheSkipped:
                            type: string
                            description: Why the job does not use the cache that it would by default, if that is full or could
                              not be filled.
                          modelDigest:
                            description: A hash of the model's files or Hub commit. For Gymnasium, it is a hash of the network's
                              architecture.
                            type: string
                          codeDigest:
                            type: string
                            description: A hash of your code.
                          requirements:
                            description: The packages that `code.requirements` adds to those in the image, each pinned to
                              one version.
                            items:
                              type: string
                            type: array
                          dataDigests:
                            description: A hash of each environment's tasks, or for Gymnasium of its observation and action
                              spaces.
                            items:
                              type: string
                            type: array
                          rules:
                            description: The version of the data loading rules that the run started with. The run keeps this
                              version, so that an upgrade does not change its tasks.
                            type: integer
                          withoutSuccess:
                            description: The environments that have no pass@k, because the preflight found that their only
                              reward does not check the answer.
                            items:
                              type: string
                            type: array
                          paused:
                            description: The environments that now have weight 0 but were trained on earlier. Unlike a benchmark,
                              such an environment is evaluated only on the tasks that were held out from its training.
                            items:
                              type: string
                            type: array
                          toolTokens:
                            description: The number of tokens that tool definitions add to each environment's prompts, if
                              any environment has tools.
                            items:
                              type: integer
                            type: array
                          lossArguments:
                            description: Those of `token_ids`, `teacher_log_probs` and `reference_log_probs` that `algorithm.loss.function`
                              takes.
                            items:
                              type: string
                            type: array
                          origin:
                            description: The checkpoint that `spec.from` resolved to.
                            properties:
                              step:
                                description: The last step that the checkpoint includes.
                                maximum: 9007199254740992
                                minimum: 0
                                type: integer
                              uri:
                                description: The checkpoint's location, as a path, pvc://CLAIM/PATH or s3://BUCKET/PATH.
                                maxLength: 4096
                                type: string
                            required: *id007
                            type: object
                          image:
                            type: string
                            description: The image that the preflight ran in, pinned by its digest, if the registry provided
                              one. Later pods with the same image use this digest, even if the tag moves.
                          movablePorts:
                            description: Whether the driver in that image can listen on other ports than its default ones,
                              as it should with hostNetwork.
                            type: boolean
                          ranksUseStorage:
                            description: Whether the trainer's pods should mount a ReadWriteMany claim, because the ranks
                              in that image can write and read checkpoints there. The operator clears it if a trainer pod
                              cannot start. See `spec.trainer.mountStorage`.
                            type: boolean
                        required: *id014
                        type: object
                      export:
                        type: string
                        description: The location of the trained model, if the job had succeeded before the edit.
                      succeeded:
                        description: Whether the job had succeeded before the edit.
                        type: boolean
                    required:
                    - edition
                    - resolved
                    type: object
                required:
                - edition
                - generation
                type: object
              claimSize:
                type: string
                description: The size that the preflight found necessary for the PersistentVolumeClaim that is created for
                  the job.
              lease:
                type: string
                description: The Lease of the operator that keeps this status up to date, as NAMESPACE/NAME.
              history:
                description: The last five attempts before the current one, oldest first.
                items:
                  description: The record of an attempt that has ended.
                  properties:
                    reason:
                      description: The cause, as one machine-readable word.
                      type: string
                    message:
                      description: The cause, as a human-readable sentence.
                      type: string
                    attempt:
                      description: The attempt's number.
                      type: integer
                    stage:
                      description: The stage that the attempt reached. The download into a model cache counts as part of the
                        preflight.
                      enum:
                      - preflight
                      - training
                      type: string
                    step:
                      description: The last step that the attempt finished.
                      type: integer
                    time:
                      description: The time at which the attempt was observed to have ended.
                      format: date-time
                      type: string
                  required:
                  - reason
                  - message
                  - attempt
                  - step
                  - time
                  type: object
                type: array
              badNodes:
                description: Up to 16 nodes that the job keeps off because their hardware has failed it, oldest first. Giving
                  the job's annotation rljob.dev/forget-bad-nodes a new value clears the list.
                items:
                  description: A node whose hardware has failed the job.
                  properties:
                    name:
                      description: The node's name.
                      type: string
                    message:
                      description: What failed there.
                      type: string
                    attempt:
                      description: The number of the attempt that it failed.
                      type: integer
                    until:
                      description: The time until which the job's trainer and engine pods keep off the node.
                      format: date-time
                      type: string
                  required:
                  - name
                  - message
                  - attempt
                  - until
                  type: object
                type: array
              badNodesForgotten:
                type: string
                description: The value of that annotation that last cleared `badNodes`.
              usage:
                description: The job's GPU usage, if it has held any GPUs.
                properties:
                  gpuHours:
                    description: The GPU-hours used by all attempts. Each pod counts from when it was assigned a node until
                      it ended.
                    type: number
                  gpus:
                    description: The number of GPUs that the job has held since `countedUntil`.
                    type: integer
                  countedUntil:
                    description: The time up to which usage is included in `gpuHours`.
                    format: date-time
                    type: string
                required:
                - countedUntil
                type: object
              conditions:
                description: The job's conditions, for use with `kubectl wait`.
                items:
                  description: A standard Kubernetes status condition.
                  properties:
                    type:
                      description: 'The condition''s type: `Complete`, `Failed`, `Suspended`, `Durable`, or a warning such
                        as `Degraded` or `FlatReward`.'
                      type: string
                    status:
                      description: Whether the condition is true.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: The cause, as one machine-readable word.
                      type: string
                    message:
                      description: The cause, as a human-readable sentence.
                      type: string
                    lastTransitionTime:
                      description: The time at which the condition's status last changed.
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
                description: The generation of the spec that this status describes.
            type: object
        x-kubernetes-validations:
        - rule: '!has(oldSelf.spec.steps) || (has(self.spec.steps) && self.spec.steps >= oldSelf.spec.steps) || oldSelf.?status.?edit.hasValue()'
          message: spec.steps can only be raised
        - rule: ([self.spec.?storage.?claimName] == [oldSelf.spec.?storage.?claimName] && [self.spec.?storage.?uri] == [oldSelf.spec.?storage.?uri]
            && [self.spec.?storage.?folder] == [oldSelf.spec.?storage.?folder] && [self.spec.?storage.?storageClassName] ==
            [oldSelf.spec.?storage.?storageClassName] && [self.spec.?storage.?ephemeral] == [oldSelf.spec.?storage.?ephemeral])
            || oldSelf.?status.?reason.orValue('') == 'NoStorage'
          message: 'only size and retain can be edited in spec.storage. To move the run, start a job with spec.from: {job:
            NAME, resume: true}'
