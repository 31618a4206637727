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
                description: What the job does. evaluate runs one evaluation; rollout writes the episodes of its steps. Neither
                  trains.
                enum:
                - train
                - evaluate
                - rollout
                type: string
                default: train
              steps:
                description: Training steps in all; required to train without an entrypoint. Raising it extends even a finished
                  run.
                maximum: 2147483647
                minimum: 1
                type: integer
              seed:
                description: Decides the order of the tasks and every sample.
                maximum: 4294967295
                minimum: 0
                type: integer
                default: 0
              entrypoint:
                properties:
                  command:
                    description: A program and its arguments, without a shell. It starts in the code's folder, and ray.init()
                      connects it.
                    items:
                      type: string
                    maxItems: 1024
                    minItems: 1
                    type: array
                  mountStorage:
                    description: Whether the workers mount the job's claim too. Across nodes, that claim must be ReadWriteMany.
                    type: boolean
                    default: false
                  sandbox:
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
                        description: By default a sandbox is limited to what its task asks for, or else to 1 CPU, 2Gi of memory
                          and 10Gi of disk.
                        x-kubernetes-validations:
                        - rule: '!(has(self.requests) && ''nvidia.com/gpu'' in self.requests) && !(has(self.limits) && ''nvidia.com/gpu''
                            in self.limits)'
                          message: ask for GPUs with the field gpus, or they would be held and not used
                      runAsUser:
                        description: Who runs its commands. 0 is root, which the chart must allow.
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                        default: 1000
                      runtimeClassName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        description: A RuntimeClass, such as one for gVisor or Kata.
                      pod:
                        properties:
                          imagePullSecrets:
                            description: As in a pod. Those of spec.pod are added.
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
                        type: object
                        description: Where it runs, and how its images are pulled.
                      egress:
                        properties:
                          setup:
                            description: While the set-up runs. allowed is DNS and the list in allow; internet adds every
                              public address.
                            enum: &id001
                            - none
                            - allowed
                            - internet
                            type: string
                            default: none
                          agent:
                            description: While the agent runs. It needs none to call the model.
                            enum: &id002
                            - none
                            - allowed
                            - internet
                            type: string
                            default: none
                          verifier:
                            description: While the tests run.
                            enum: &id003
                            - none
                            - allowed
                            - internet
                            type: string
                            default: none
                          allow:
                            description: Further destinations, such as a private mirror.
                            items:
                              properties:
                                cidr:
                                  description: A range of addresses.
                                  maxLength: 43
                                  pattern: ^[0-9a-f.:]+/[0-9]{1,3}$
                                  type: string
                                ports:
                                  description: TCP ports there. By default all.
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
                        description: What it may connect to. By default nothing. The chart must allow anything else.
                        x-kubernetes-validations:
                        - rule: 'has(self.allow) && size(self.allow) > 0 ? self.setup != ''none'' || self.agent != ''none''
                            || self.verifier != ''none'' : self.setup != ''allowed'' && self.agent != ''allowed'' && self.verifier
                            != ''allowed'''
                          message: allowed needs a list in allow, and allow needs a phase with allowed or internet
                    type: object
                    description: Lets the program ask for sandboxes, with these settings.
                required:
                - command
                type: object
                description: A Ray program of your own, such as RLlib or verl, in place of model, environments and algorithm.
              from:
                properties:
                  job:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: An RLJob in the same namespace.
                  sweep:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: An RLSweep in the same namespace, which stands for its best trial. The job waits for it to
                      end.
                  path:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: 'A run''s or a local sweep''s folder, or one checkpoint: a path, pvc://CLAIM/PATH or s3://BUCKET/PATH.'
                  checkpoint:
                    description: best, latest or a step. By default latest.
                    minimum: 1
                    pattern: ^(best|latest)$
                    anyOf:
                    - type: integer
                    - type: string
                    x-kubernetes-int-or-string: true
                  resume:
                    type: boolean
                    description: 'Whether to go on with its optimizer, its step and its place in the data. By default false:
                      only its weights.'
                type: object
                description: Start from another run's checkpoint. Model, environments and code come from it unless they are
                  given.
                x-kubernetes-validations:
                - rule: '[has(self.job), has(self.sweep), has(self.path)].exists_one(given, given)'
                  message: from takes exactly one of job, sweep and path
              environments:
                description: The tasks and their rewards. With from, each takes the place of the checkpoint's of its name,
                  or is added.
                items:
                  properties:
                    name:
                      description: Names this environment in metrics and episodes.
                      maxLength: 63
                      pattern: ^[A-Za-z0-9][-_.A-Za-z0-9]*$
                      type: string
                    weight:
                      description: Its share of the training tasks, against the other environments' weights. 0 makes it a
                        benchmark.
                      minimum: 0
                      type: number
                      default: 1.0
                    evaluation:
                      properties:
                        episodes:
                          maximum: 1000000
                          minimum: 0
                          type: integer
                          description: The most held-out tasks. By default spec.evaluation.episodes, or all of a benchmark's.
                        samples:
                          maximum: 4096
                          minimum: 1
                          type: integer
                          description: Episodes for each task. By default spec.evaluation.samples.
                        sampling:
                          properties:
                            temperature:
                              description: 0 takes the likeliest token. By default 1, and 0 in an evaluation with one sample
                                a task.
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
                              description: Sample only among the likeliest tokens that together have this probability. By
                                default 1.0.
                              exclusiveMinimum: true
                              maximum: 1
                              type: number
                              minimum: 0
                            stop:
                              description: Strings that end a reply. They are kept in it, but are not part of its answer.
                              items:
                                minLength: 1
                                type: string
                              maxItems: 32
                              type: array
                          type: object
                          description: How it samples, where that differs from spec.evaluation.sampling.
                      type: object
                      description: How this environment is evaluated, where that differs from spec.evaluation.
                      x-kubernetes-validations:
                      - rule: '!has(self.samples) || self.samples == 1 || !has(self.sampling) || !has(self.sampling.temperature)
                          || self.sampling.temperature > 0.0'
                        message: 'at temperature 0 all samples of a task are alike: remove samples, or raise the temperature'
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
                          description: Which subset to take from a folder or a hub data set that has several, or which sheet
                            of a workbook.
                        encoding:
                          maxLength: 32
                          minLength: 1
                          type: string
                          description: The encoding of text files, such as cp1250. By default it is detected.
                        promptColumn:
                          minLength: 1
                          type: string
                          description: The column with the prompt, as text or as chat messages. Usual names are recognised
                            without it.
                        answerColumn:
                          minLength: 1
                          type: string
                          description: The column with the reference answer. Usual names are recognised without it.
                        ignoreColumns:
                          items:
                            minLength: 1
                            type: string
                          maxItems: 64
                          type: array
                          description: Columns that the model is not to see, though their names suggest it, such as system,
                            tools or images.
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
                                - code
                                type: string
                                description: A built-in reward. code runs the row's unit tests in a sandbox.
                              function:
                                maxLength: 253
                                pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                                type: string
                                description: Your own function, as module:attribute.
                              label:
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-_.A-Za-z0-9]*$
                                type: string
                                description: This part's name in metrics and episodes. By default its name or function.
                              success:
                                type: boolean
                                description: Whether 1 or more from this part is a success, for pass@k. By default the one
                                  that checks the answer decides.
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
                                description: How long one call may take before its process is killed. By default timeouts.call;
                                  10s for code.
                              onError:
                                type: number
                                description: The score to give if the function raises or times out. Without it, the episode
                                  is a fault.
                            type: object
                            x-kubernetes-validations:
                            - rule: has(self.name) != has(self.function)
                              message: a reward takes exactly one of name and function
                            - rule: '!has(self.onError) || !has(self.name) || self.name != ''code'''
                              message: 'onError does not apply to the code reward: code that fails scores 0, and a lost sandbox
                                is a fault'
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
                        sandbox:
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
                              description: By default a sandbox is limited to what its task asks for, or else to 1 CPU, 2Gi
                                of memory and 10Gi of disk.
                              x-kubernetes-validations:
                              - rule: '!(has(self.requests) && ''nvidia.com/gpu'' in self.requests) && !(has(self.limits)
                                  && ''nvidia.com/gpu'' in self.limits)'
                                message: ask for GPUs with the field gpus, or they would be held and not used
                            runAsUser:
                              description: Who runs its commands. 0 is root, which the chart must allow.
                              maximum: 2147483647
                              minimum: 0
                              type: integer
                              default: 1000
                            runtimeClassName:
                              maxLength: 253
                              pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                              type: string
                              description: A RuntimeClass, such as one for gVisor or Kata.
                            pod:
                              properties:
                                imagePullSecrets:
                                  description: As in a pod. Those of spec.pod are added.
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
                              type: object
                              description: Where it runs, and how its images are pulled.
                            image:
                              maxLength: 512
                              pattern: ^[A-Za-z0-9][-_.:/@A-Za-z0-9]*$
                              type: string
                              description: An image with python3. By default the operator's own, or this machine's files in
                                a local run.
                          type: object
                          description: Where the code reward runs the tests.
                      required:
                      - path
                      - rewards
                      type: object
                      description: Tasks from files, and rewards for the replies.
                      x-kubernetes-validations:
                      - rule: '!has(self.sandbox) || self.rewards.exists(r, has(r.name) && r.name == ''code'')'
                        message: sandbox applies only to a data set with the code reward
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
                        sandbox:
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
                              description: By default a sandbox is limited to what its task asks for, or else to 1 CPU, 2Gi
                                of memory and 10Gi of disk.
                              x-kubernetes-validations:
                              - rule: '!(has(self.requests) && ''nvidia.com/gpu'' in self.requests) && !(has(self.limits)
                                  && ''nvidia.com/gpu'' in self.limits)'
                                message: ask for GPUs with the field gpus, or they would be held and not used
                            runAsUser:
                              description: Who runs its commands. 0 is root, which the chart must allow.
                              maximum: 2147483647
                              minimum: 0
                              type: integer
                              default: 1000
                            runtimeClassName:
                              maxLength: 253
                              pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                              type: string
                              description: A RuntimeClass, such as one for gVisor or Kata.
                            pod:
                              properties:
                                imagePullSecrets:
                                  description: As in a pod. Those of spec.pod are added.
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
                              type: object
                              description: Where it runs, and how its images are pulled.
                            image:
                              maxLength: 512
                              pattern: ^[A-Za-z0-9][-_.:/@A-Za-z0-9]*$
                              type: string
                              description: An image with python3. By default the operator's own, or this machine's files in
                                a local run.
                          type: object
                          description: Runs your class in an image of its own, with a fresh sandbox for every episode.
                      type: object
                      description: An environment that takes replies as actions over several turns, and gives its own rewards.
                      x-kubernetes-validations:
                      - rule: '!has(self.sandbox) || has(self.class)'
                        message: sandbox applies only to a class of your own
                      - rule: has(self.id) != has(self.class)
                        message: a text environment takes exactly one of id and class
                    agent:
                      properties:
                        tasks:
                          properties:
                            path:
                              description: A Harbor task's folder, a folder of those, or rows as ROLL has them for SWE-bench.
                              minLength: 1
                              type: string
                            evalPath:
                              minLength: 1
                              type: string
                              description: The held-out tasks. By default some of the training tasks.
                            tests:
                              minLength: 1
                              type: string
                              description: For rows, a folder in which each task_name has a folder with its tests.
                            image:
                              maxLength: 512
                              pattern: ^[A-Za-z0-9][-_.:/@A-Za-z0-9]*$
                              type: string
                              description: For tasks that name none. By default the operator's own, or this machine's files
                                in a local run.
                          required:
                          - path
                          type: object
                          description: What the agent is to do, and the tests that score it.
                        command:
                          description: The agent's command line, in which {prompt} or {promptFile} stands for the task. By
                            default a shell agent.
                          items:
                            type: string
                          maxItems: 256
                          type: array
                        image:
                          maxLength: 512
                          pattern: ^[A-Za-z0-9][-_.:/@A-Za-z0-9]*$
                          type: string
                          description: An image whose folder /agent every sandbox gets, with /agent/bin on its PATH.
                        env:
                          description: Variables for every command in the sandbox.
                          type: object
                          additionalProperties:
                            type: string
                        setup:
                          description: Commands that run before the agent, in order.
                          items:
                            properties:
                              command:
                                description: A line for the image's shell. If it fails, the episode is a fault.
                                minLength: 1
                                type: string
                              timeout:
                                description: How long it may take.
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
                          description: The most calls to the model, in each step of a task.
                          maximum: 10000
                          minimum: 1
                          type: integer
                          default: 50
                        timeout:
                          maxLength: 32
                          pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                          type: string
                          description: How long the agent may work, not counting waits for the model. By default what the
                            task says, or 30m.
                        systemPrompt:
                          minLength: 1
                          type: string
                          description: For the built-in agent, a system message in place of its own.
                        verifier:
                          properties:
                            timeout:
                              maxLength: 32
                              pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                              type: string
                              description: How long the tests may take before they count as failed. By default what the task
                                says, or 10m.
                            keepProcesses:
                              description: Whether what the agent left running, such as a server, lives on while the tests
                                run.
                              type: boolean
                              default: false
                            separate:
                              description: Whether the tests run in a fresh sandbox, which gets only the agent's files.
                              type: boolean
                              default: false
                            paths:
                              description: What a separate verifier gets, beside the task's artifacts. With neither, the working
                                folder.
                              items:
                                maxLength: 1024
                                pattern: ^/.+$
                                type: string
                              maxItems: 32
                              type: array
                          type: object
                          description: How the tests are run.
                          x-kubernetes-validations:
                          - rule: '!(self.separate && self.keepProcesses)'
                            message: 'a separate verifier cannot reach the agent''s processes: remove keepProcesses, or separate'
                        sandbox:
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
                              description: By default a sandbox is limited to what its task asks for, or else to 1 CPU, 2Gi
                                of memory and 10Gi of disk.
                              x-kubernetes-validations:
                              - rule: '!(has(self.requests) && ''nvidia.com/gpu'' in self.requests) && !(has(self.limits)
                                  && ''nvidia.com/gpu'' in self.limits)'
                                message: ask for GPUs with the field gpus, or they would be held and not used
                            runAsUser:
                              description: Who runs its commands. 0 is root, which the chart must allow.
                              maximum: 2147483647
                              minimum: 0
                              type: integer
                              default: 1000
                            runtimeClassName:
                              maxLength: 253
                              pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                              type: string
                              description: A RuntimeClass, such as one for gVisor or Kata.
                            pod:
                              properties:
                                imagePullSecrets:
                                  description: As in a pod. Those of spec.pod are added.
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
                              type: object
                              description: Where it runs, and how its images are pulled.
                            egress:
                              properties:
                                setup:
                                  description: While the set-up runs. allowed is DNS and the list in allow; internet adds
                                    every public address.
                                  enum: *id001
                                  type: string
                                  default: none
                                agent:
                                  description: While the agent runs. It needs none to call the model.
                                  enum: *id002
                                  type: string
                                  default: none
                                verifier:
                                  description: While the tests run.
                                  enum: *id003
                                  type: string
                                  default: none
                                allow:
                                  description: Further destinations, such as a private mirror.
                                  items:
                                    properties:
                                      cidr:
                                        description: A range of addresses.
                                        maxLength: 43
                                        pattern: ^[0-9a-f.:]+/[0-9]{1,3}$
                                        type: string
                                      ports:
                                        description: TCP ports there. By default all.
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
                              description: What it may connect to. By default nothing. The chart must allow anything else.
                              x-kubernetes-validations:
                              - rule: 'has(self.allow) && size(self.allow) > 0 ? self.setup != ''none'' || self.agent != ''none''
                                  || self.verifier != ''none'' : self.setup != ''allowed'' && self.agent != ''allowed'' &&
                                  self.verifier != ''allowed'''
                                message: allowed needs a list in allow, and allow needs a phase with allowed or internet
                          type: object
                          description: Its limits and its network.
                      required:
                      - tasks
                      type: object
                      description: Tasks that are solved by commands in a sandbox, and scored by tests there.
                      x-kubernetes-validations:
                      - rule: '!has(self.systemPrompt) || !has(self.command) || size(self.command) == 0'
                        message: 'systemPrompt applies only to the built-in agent: remove it, or command'
                    gymnasium:
                      properties:
                        id:
                          minLength: 1
                          type: string
                          description: 'A registered environment, such as CartPole-v1. With module: in front, that module
                            is imported first.'
                        class:
                          maxLength: 253
                          pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                          type: string
                          description: Your own class, or a function that makes one, as module:attribute.
                        config:
                          description: Keyword arguments for it, or the one dict that an environment for RLlib takes.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxTurns:
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                          description: An episode is cut off after this many steps. By default at its registered limit, or
                            else after 10,000.
                        concurrency:
                          maximum: 4096
                          minimum: 1
                          type: integer
                          description: Instances in each rollout worker. By default one for every 256 transitions that it
                            plays in a step, up to 64.
                      type: object
                      description: An environment with Gymnasium's interface, for a network in place of a language model.
                      x-kubernetes-validations:
                      - rule: has(self.id) != has(self.class)
                        message: an environment takes exactly one of id and class
                    pettingzoo:
                      properties:
                        id:
                          minLength: 1
                          type: string
                          description: A module that has parallel_env, such as pettingzoo.butterfly.pistonball_v6.
                        class:
                          maxLength: 253
                          pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                          type: string
                          description: Your own class, or a function that makes one, as module:attribute.
                        config:
                          description: Keyword arguments for it, or the one dict that an environment for RLlib takes.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxTurns:
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                          description: An episode is cut off after this many steps. By default at its registered limit, or
                            else after 10,000.
                        concurrency:
                          maximum: 4096
                          minimum: 1
                          type: integer
                          description: Instances in each rollout worker. By default one for every 256 transitions that it
                            plays in a step, up to 64.
                        policies:
                          description: Whether agents with the same spaces share a network, or each has its own.
                          enum:
                          - shared
                          - separate
                          type: string
                          default: shared
                      type: object
                      description: 'One with several agents: PettingZoo''s parallel interface, or RLlib''s.'
                      x-kubernetes-validations:
                      - rule: has(self.id) != has(self.class)
                        message: an environment takes exactly one of id and class
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - rule: '[has(self.dataset), has(self.text), has(self.agent), has(self.gymnasium), has(self.pettingzoo)].exists_one(given,
                      given)'
                    message: an environment takes exactly one of dataset, text, agent, gymnasium and pettingzoo
                  - rule: '!has(self.evaluation) || !(has(self.gymnasium) || has(self.pettingzoo))'
                    message: an environment's evaluation applies only to a language model
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.hasValue()] == [oldSelf.?dataset.hasValue()]
                    message: 'spec.environments[].dataset cannot be edited: undo that, or start a job with a new name. spec.from
                      lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?subset] == [oldSelf.?dataset.?subset]
                    message: 'spec.environments[].dataset.subset cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?encoding] == [oldSelf.?dataset.?encoding]
                    message: 'spec.environments[].dataset.encoding cannot be edited: undo that, or start a job with a new
                      name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?promptColumn] == [oldSelf.?dataset.?promptColumn]
                    message: 'spec.environments[].dataset.promptColumn cannot be edited: undo that, or start a job with a
                      new name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?answerColumn] == [oldSelf.?dataset.?answerColumn]
                    message: 'spec.environments[].dataset.answerColumn cannot be edited: undo that, or start a job with a
                      new name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?ignoreColumns] == [oldSelf.?dataset.?ignoreColumns]
                    message: 'spec.environments[].dataset.ignoreColumns cannot be edited: undo that, or start a job with a
                      new name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?promptTemplate] == [oldSelf.?dataset.?promptTemplate]
                    message: 'spec.environments[].dataset.promptTemplate cannot be edited: undo that, or start a job with
                      a new name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?systemPrompt] == [oldSelf.?dataset.?systemPrompt]
                    message: 'spec.environments[].dataset.systemPrompt cannot be edited: undo that, or start a job with a
                      new name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?examples] == [oldSelf.?dataset.?examples]
                    message: 'spec.environments[].dataset.examples cannot be edited: undo that, or start a job with a new
                      name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || ([self.?dataset.?rewards.hasValue()] == [oldSelf.?dataset.?rewards.hasValue()]
                      && (!self.?dataset.?rewards.hasValue() || ([self.dataset.rewards.map(item, item.?name)] == [oldSelf.dataset.rewards.map(item,
                      item.?name)] && [self.dataset.rewards.map(item, item.?function)] == [oldSelf.dataset.rewards.map(item,
                      item.?function)] && [self.dataset.rewards.map(item, item.?label)] == [oldSelf.dataset.rewards.map(item,
                      item.?label)] && [self.dataset.rewards.map(item, item.?success)] == [oldSelf.dataset.rewards.map(item,
                      item.?success)] && [self.dataset.rewards.map(item, item.?weight)] == [oldSelf.dataset.rewards.map(item,
                      item.?weight)] && [self.dataset.rewards.map(item, item.?config)] == [oldSelf.dataset.rewards.map(item,
                      item.?config)] && [self.dataset.rewards.map(item, item.?batch)] == [oldSelf.dataset.rewards.map(item,
                      item.?batch)] && [self.dataset.rewards.map(item, item.?onError)] == [oldSelf.dataset.rewards.map(item,
                      item.?onError)])))
                    message: 'spec.environments[].dataset.rewards cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?tools] == [oldSelf.?dataset.?tools]
                    message: 'spec.environments[].dataset.tools cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?maxTurns] == [oldSelf.?dataset.?maxTurns]
                    message: 'spec.environments[].dataset.maxTurns cannot be edited: undo that, or start a job with a new
                      name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?dataset.?sandbox] == [oldSelf.?dataset.?sandbox]
                    message: 'spec.environments[].dataset.sandbox cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.hasValue()] == [oldSelf.?text.hasValue()]
                    message: 'spec.environments[].text cannot be edited: undo that, or start a job with a new name. spec.from
                      lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?id] == [oldSelf.?text.?id]
                    message: 'spec.environments[].text.id cannot be edited: undo that, or start a job with a new name. spec.from
                      lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?class] == [oldSelf.?text.?class]
                    message: 'spec.environments[].text.class cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?config] == [oldSelf.?text.?config]
                    message: 'spec.environments[].text.config cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?maxTurns.orValue(10)] == [oldSelf.?text.?maxTurns.orValue(10)]
                    message: 'spec.environments[].text.maxTurns cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?systemPrompt] == [oldSelf.?text.?systemPrompt]
                    message: 'spec.environments[].text.systemPrompt cannot be edited: undo that, or start a job with a new
                      name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?onError] == [oldSelf.?text.?onError]
                    message: 'spec.environments[].text.onError cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?text.?sandbox] == [oldSelf.?text.?sandbox]
                    message: 'spec.environments[].text.sandbox cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.hasValue()] == [oldSelf.?agent.hasValue()]
                    message: 'spec.environments[].agent cannot be edited: undo that, or start a job with a new name. spec.from
                      lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?tasks.hasValue()] == [oldSelf.?agent.?tasks.hasValue()]
                    message: 'spec.environments[].agent.tasks cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?tasks.?image] == [oldSelf.?agent.?tasks.?image]
                    message: 'spec.environments[].agent.tasks.image cannot be edited: undo that, or start a job with a new
                      name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?command] == [oldSelf.?agent.?command]
                    message: 'spec.environments[].agent.command cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?image] == [oldSelf.?agent.?image]
                    message: 'spec.environments[].agent.image cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?env] == [oldSelf.?agent.?env]
                    message: 'spec.environments[].agent.env cannot be edited: undo that, or start a job with a new name. spec.from
                      lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || ([self.?agent.?setup.hasValue()] == [oldSelf.?agent.?setup.hasValue()]
                      && (!self.?agent.?setup.hasValue() || ([self.agent.setup.map(item, item.?command)] == [oldSelf.agent.setup.map(item,
                      item.?command)])))
                    message: 'spec.environments[].agent.setup cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?maxTurns.orValue(50)] == [oldSelf.?agent.?maxTurns.orValue(50)]
                    message: 'spec.environments[].agent.maxTurns cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?systemPrompt] == [oldSelf.?agent.?systemPrompt]
                    message: 'spec.environments[].agent.systemPrompt cannot be edited: undo that, or start a job with a new
                      name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?verifier.hasValue()] == [oldSelf.?agent.?verifier.hasValue()]
                    message: 'spec.environments[].agent.verifier cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?verifier.?keepProcesses.orValue(false)] == [oldSelf.?agent.?verifier.?keepProcesses.orValue(false)]
                    message: 'spec.environments[].agent.verifier.keepProcesses cannot be edited: undo that, or start a job
                      with a new name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?verifier.?separate.orValue(false)] == [oldSelf.?agent.?verifier.?separate.orValue(false)]
                    message: 'spec.environments[].agent.verifier.separate cannot be edited: undo that, or start a job with
                      a new name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?verifier.?paths] == [oldSelf.?agent.?verifier.?paths]
                    message: 'spec.environments[].agent.verifier.paths cannot be edited: undo that, or start a job with a
                      new name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?agent.?sandbox] == [oldSelf.?agent.?sandbox]
                    message: 'spec.environments[].agent.sandbox cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?gymnasium.hasValue()] == [oldSelf.?gymnasium.hasValue()]
                    message: 'spec.environments[].gymnasium cannot be edited: undo that, or start a job with a new name. spec.from
                      lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?gymnasium.?id] == [oldSelf.?gymnasium.?id]
                    message: 'spec.environments[].gymnasium.id cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?gymnasium.?class] == [oldSelf.?gymnasium.?class]
                    message: 'spec.environments[].gymnasium.class cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?gymnasium.?config] == [oldSelf.?gymnasium.?config]
                    message: 'spec.environments[].gymnasium.config cannot be edited: undo that, or start a job with a new
                      name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?gymnasium.?maxTurns] == [oldSelf.?gymnasium.?maxTurns]
                    message: 'spec.environments[].gymnasium.maxTurns cannot be edited: undo that, or start a job with a new
                      name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?pettingzoo.hasValue()] == [oldSelf.?pettingzoo.hasValue()]
                    message: 'spec.environments[].pettingzoo cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?pettingzoo.?id] == [oldSelf.?pettingzoo.?id]
                    message: 'spec.environments[].pettingzoo.id cannot be edited: undo that, or start a job with a new name.
                      spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?pettingzoo.?class] == [oldSelf.?pettingzoo.?class]
                    message: 'spec.environments[].pettingzoo.class cannot be edited: undo that, or start a job with a new
                      name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?pettingzoo.?config] == [oldSelf.?pettingzoo.?config]
                    message: 'spec.environments[].pettingzoo.config cannot be edited: undo that, or start a job with a new
                      name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?pettingzoo.?maxTurns] == [oldSelf.?pettingzoo.?maxTurns]
                    message: 'spec.environments[].pettingzoo.maxTurns cannot be edited: undo that, or start a job with a new
                      name. spec.from lets it start from this one''s checkpoint'
                  - rule: oldSelf.weight == 0.0 || [self.?pettingzoo.?policies.orValue("shared")] == [oldSelf.?pettingzoo.?policies.orValue("shared")]
                    message: 'spec.environments[].pettingzoo.policies cannot be edited: undo that, or start a job with a new
                      name. spec.from lets it start from this one''s checkpoint'
                maxItems: 64
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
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
                  lora:
                    properties:
                      rank:
                        description: The adapter's rank.
                        maximum: 512
                        minimum: 1
                        type: integer
                        default: 16
                      alpha:
                        description: The adapter's output is multiplied by alpha / rank.
                        minimum: 1
                        type: integer
                        default: 32
                      targetModules:
                        description: The linear layers to adapt, such as q_proj. By default all of them but the output head.
                        items:
                          minLength: 1
                          type: string
                        maxItems: 64
                        type: array
                      merge:
                        description: Whether the export is the whole model with the adapter merged in, and not the adapter
                          alone.
                        type: boolean
                        default: false
                    type: object
                    description: Train a low-rank adapter and leave the model's own weights as they are. A critic gets one
                      too.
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
                description: The language model to train. Required for dataset, text and agent environments, unless from has
                  it.
              network:
                properties:
                  hidden:
                    description: The widths of the layers after the features, in the policy and in the critic. By default
                      [64, 64].
                    items:
                      maximum: 65536
                      minimum: 1
                      type: integer
                    maxItems: 32
                    type: array
                  activation:
                    description: What follows each of those layers.
                    enum:
                    - tanh
                    - relu
                    type: string
                    default: tanh
                  normalizeObservations:
                    description: Whether numbers other than images are standardised by their running mean and deviation.
                    type: boolean
                    default: true
                  class:
                    maxLength: 253
                    pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                    type: string
                    description: Your own nn.Module from a batch of observations to features, as module:attribute. It is given
                      their space.
                  config:
                    description: Further keyword arguments for the class.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: For Gymnasium and PettingZoo, in place of a model. By default it follows from the spaces.
                x-kubernetes-validations:
                - rule: '!has(self.config) || has(self.class)'
                  message: config applies only to a class
              algorithm:
                properties:
                  name:
                    description: A preset for advantage and loss. By default grpo; ppo for Gymnasium and PettingZoo.
                    enum:
                    - grpo
                    - rloo
                    - gspo
                    - cispo
                    - stepReinforce
                    - reinforcePlusPlus
                    - ppo
                    type: string
                  learningRate:
                    exclusiveMinimum: true
                    type: number
                    description: AdamW's learning rate. By default 1e-6, or 1e-5 with LoRA; 1e-3 for Gymnasium, or 3e-4 with
                      images.
                    minimum: 0
                  weightDecay:
                    minimum: 0
                    type: number
                    description: AdamW's weight decay, for every trained parameter. By default 0.
                  schedule:
                    properties:
                      name:
                        description: After the warm-up the learning rate stays, or falls to 0 by the end of the run. By default
                          constant.
                        enum:
                        - constant
                        - linear
                        - cosine
                        type: string
                      warmupSteps:
                        description: Steps over which the learning rate rises from 0. By default 0.
                        minimum: 0
                        type: integer
                    type: object
                    description: How the learning rate changes over the steps.
                  groupSize:
                    description: Episodes sampled for each task. By default 8.
                    maximum: 4096
                    minimum: 1
                    type: integer
                  groupsPerStep:
                    description: Tasks in one training step. By default 16.
                    maximum: 65536
                    minimum: 1
                    type: integer
                  maxRefills:
                    description: How many more groups a step may sample, in place of those in which all episodes succeed or
                      all fail. By default 0.
                    maximum: 1048576
                    minimum: 0
                    type: integer
                  epochs:
                    description: Passes over a step's episodes. By default 1; 10 for Gymnasium, or 4 with images.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  minibatches:
                    description: Optimizer steps in each pass. By default 1; for Gymnasium, one for every 128 transitions,
                      up to 32.
                    maximum: 65536
                    minimum: 1
                    type: integer
                  transitionsPerStep:
                    maximum: 16777216
                    minimum: 2
                    type: integer
                    description: For Gymnasium, the environments' steps in one training step, over all workers. By default
                      2048.
                  normalizeRewards:
                    type: boolean
                    description: For Gymnasium, whether rewards are divided by the running deviation of their discounted sum.
                      By default true.
                  maxStaleness:
                    maximum: 64
                    minimum: 0
                    type: integer
                    description: How many steps sampling may run ahead of training. By default 1 if the engines have GPUs
                      of their own, else 0.
                  advantage:
                    properties:
                      baseline:
                        enum:
                        - group
                        - leaveOneOut
                        - environment
                        - batch
                        - none
                        type: string
                        description: Whose mean is taken from a reward. By default group; leaveOneOut for rloo. Not for ppo
                          or reinforcePlusPlus.
                      divideByStd:
                        type: boolean
                        description: Whether to divide by the standard deviation of the same rewards as the baseline's. By
                          default false.
                      gamma:
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        description: For ppo and reinforcePlusPlus, the discount from one token to the next. By default 1;
                          0.99 for Gymnasium.
                        minimum: 0
                      turnGamma:
                        maximum: 1
                        minimum: 0
                        type: number
                        description: For ppo and stepReinforce, the discount from one turn to the next. By default 0.95.
                      gaeLambda:
                        maximum: 1
                        minimum: 0
                        type: number
                        description: 'For ppo: 1 trusts the rewards that followed, 0 the critic. By default 1; 0.95 for Gymnasium.'
                      biLevel:
                        type: boolean
                        description: For ppo, whether GAE runs over the ends of turns first, and then within each turn. By
                          default false.
                      kl:
                        minimum: 0
                        type: number
                        description: For ppo and reinforcePlusPlus, a token's reward falls by this times its log-ratio to
                          the initial model.
                      whiten:
                        type: boolean
                        description: Whether to standardise advantages over the step's tokens. By default only for ppo and
                          reinforcePlusPlus.
                      clip:
                        exclusiveMinimum: true
                        type: number
                        description: The largest size of an advantage, after whitening.
                        minimum: 0
                      keepShare:
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        description: 'Train only on this share of the groups: those whose rewards vary most.'
                        minimum: 0
                      function:
                        maxLength: 253
                        pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                        type: string
                        description: Your own function from a group's rewards to its advantages, as module:attribute, in place
                          of the baseline.
                      config:
                        description: Further keyword arguments for the function.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: How rewards become advantages.
                    x-kubernetes-validations:
                    - rule: '!has(self.config) || has(self.function)'
                      message: config applies only to a function
                    - rule: '!has(self.function) || !(has(self.baseline) || has(self.divideByStd))'
                      message: 'a function takes the place of baseline and divideByStd: remove those'
                    - rule: '!has(self.divideByStd) || !self.divideByStd || !has(self.baseline) || self.baseline != ''none'''
                      message: divideByStd needs a baseline
                  loss:
                    properties:
                      name:
                        enum:
                        - clip
                        - gspo
                        - cispo
                        type: string
                        description: By default clip, which is PPO's objective, unless the algorithm is gspo or cispo.
                      clipLow:
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        description: The ratio is clipped at 1 less this. By default 0.2; 0.0003 for gspo, 1 for cispo.
                        minimum: 0
                      clipHigh:
                        exclusiveMinimum: true
                        type: number
                        description: The ratio is clipped at 1 plus this. By default 0.28; 0.0004 for gspo, 4 for cispo, 0.2
                          for Gymnasium.
                        minimum: 0
                      dualClip:
                        exclusiveMinimum: true
                        type: number
                        description: For clip, the largest ratio that counts where the advantage is negative.
                        minimum: 1
                      maxImportance:
                        minimum: 1
                        type: number
                        description: The cap on the weight that corrects for how a token was sampled. By default 2.
                      average:
                        enum:
                        - token
                        - episode
                        type: string
                        description: What counts equally in an optimizer step. By default each token; each episode for gspo.
                      maskTruncated:
                        type: boolean
                        description: Whether an episode with a cut-off reply is left out of the loss. Its reward still counts
                          in the baseline.
                      kl:
                        description: The weight of the KL divergence from the initial model. By default 0.0.
                        minimum: 0
                        type: number
                      entropy:
                        description: The weight of the entropy bonus. By default 0.0.
                        minimum: 0
                        type: number
                      function:
                        maxLength: 253
                        pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                        type: string
                        description: Your own function that gives each token's loss, as module:attribute. kl and entropy are
                          added to it.
                      config:
                        description: Further keyword arguments for the function.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: How advantages become a loss.
                    x-kubernetes-validations:
                    - rule: '!has(self.config) || has(self.function)'
                      message: config applies only to a function
                    - rule: '!has(self.function) || !(has(self.name) || has(self.clipLow) || has(self.clipHigh) || has(self.dualClip)
                        || has(self.maxImportance))'
                      message: 'a function takes the place of name, clipLow, clipHigh, dualClip and maxImportance: remove
                        those'
                  critic:
                    properties:
                      learningRate:
                        exclusiveMinimum: true
                        type: number
                        description: By default 1e-5, or 1e-4 with LoRA. It follows the schedule.
                        minimum: 0
                      clip:
                        exclusiveMinimum: true
                        type: number
                        description: How far a value may move within one step before its loss stops falling.
                        minimum: 0
                      warmupSteps:
                        description: Steps at the start in which only the critic learns. By default 0.
                        minimum: 0
                        type: integer
                    type: object
                    description: For ppo, how the critic learns. It is a copy of the model with a value head.
                type: object
                description: How the model learns.
                x-kubernetes-validations:
                - rule: '!has(self.groupSize) || self.groupSize > 1 || !((has(self.maxRefills) && self.maxRefills > 0) ||
                    (has(self.advantage) && has(self.advantage.keepShare)))'
                  message: maxRefills and advantage.keepShare look at how a group's rewards vary, so groupSize must be 2 or
                    more
                - rule: '!has(self.minibatches) || !has(self.transitionsPerStep) || 2 * self.minibatches <= self.transitionsPerStep'
                  message: each minibatch needs at least two transitions
                - rule: '!has(self.critic) || (has(self.name) ? self.name : ''grpo'') == ''ppo'''
                  message: critic applies only to ppo
                - rule: '!has(self.loss) || !has(self.loss.dualClip) || !((has(self.loss.name) ? self.loss.name : (has(self.name)
                    ? self.name : ''grpo'')) in [''gspo'', ''cispo''])'
                  message: loss.dualClip applies only to the clip loss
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
                    description: Strings that end a reply. They are kept in it, but are not part of its answer.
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
                    description: The most held-out tasks in each environment. 0 turns evaluation off. By default 128; 16 for
                      Gymnasium.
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
                        description: Strings that end a reply. They are kept in it, but are not part of its answer.
                        items:
                          minLength: 1
                          type: string
                        maxItems: 32
                        type: array
                    type: object
                    description: How evaluation samples, where that differs from training.
                  metric:
                    description: 'What decides the best evaluation: reward, pass@K or a reward''s label; ENVIRONMENT/ in front
                      narrows it to one. By default reward.'
                    maxLength: 400
                    minLength: 1
                    type: string
                  video:
                    description: For Gymnasium, whether each environment's first episode is saved as a GIF, in videos/ of
                      the run's folder. By default False.
                    type: boolean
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
                  uri:
                    maxLength: 512
                    pattern: ^s3://[A-Za-z0-9][-._A-Za-z0-9]*(/[^/?#\s]+)*/?$
                    type: string
                    description: s3://BUCKET/PATH. Each job has a folder of its own there. The pods need AWS's usual variables.
                  size:
                    minimum: 0
                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                    description: The size of the job's own claim. By default it follows the preflight's estimate. Raising
                      it expands the claim.
                    anyOf:
                    - type: integer
                    - type: string
                    x-kubernetes-int-or-string: true
                  storageClassName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: The StorageClass of the job's own claim. By default the cluster's default.
                  retain:
                    type: boolean
                    description: Whether the job's own claim stays when the job is deleted, once it holds a run. By default
                      true.
                  folder:
                    maxLength: 200
                    pattern: ^[A-Za-z0-9][-._A-Za-z0-9]*(/[A-Za-z0-9][-._A-Za-z0-9]*)*$
                    type: string
                    description: A fixed name for the run's folder, so that a job which is made again resumes. By default
                      NAME-UID.
                  ephemeral:
                    type: boolean
                    description: 'Whether to store nothing: checkpoints and the trained model end with the driver''s pod.
                      By default false.'
                type: object
                description: Where the run's folder is. By default where the chart says, else on a claim that outlives the
                  job.
                x-kubernetes-validations:
                - rule: '[has(self.claimName), has(self.uri), has(self.size) || has(self.storageClassName) || has(self.retain)].filter(given,
                    given).size() <= 1'
                  message: storage takes claimName, or uri, or size, storageClassName and retain for a claim of the job's
                    own
                - rule: '!has(self.ephemeral) || !self.ephemeral || !(has(self.claimName) || has(self.uri) || has(self.size)
                    || has(self.storageClassName) || has(self.retain) || has(self.folder))'
                  message: storage.ephemeral stores nothing, so it takes no other field
                - rule: '!has(self.folder) || !has(self.retain) || self.retain'
                  message: 'storage.folder lets a later job resume the run, which retain: false would delete'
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
                        description: The ZeRO stage. By default 1 on one rank without offload, 3 past 3 billion parameters
                          on several, and else 2.
                      offload:
                        description: Whether the optimizer keeps its state in the host's memory, and takes its steps on the
                          CPU.
                        type: boolean
                        default: false
                      config:
                        description: Further settings, as in DeepSpeed's JSON configuration, merged in last.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: How the model is spread over the ranks.
                  microBatchTokens:
                    maximum: 16777216
                    minimum: 1
                    type: integer
                    description: Rows are packed up to this many tokens for one pass; a longer row goes alone. By default
                      8192; 1024 on a CPU.
                  gradientCheckpointing:
                    type: boolean
                    description: Whether to compute activations again rather than keep them. By default on GPUs, and above
                      2048 tokens a pass.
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
                  colocate:
                    type: boolean
                    description: Whether engines run in the trainer's pods, and take turns with it. By default if only the
                      trainer has GPUs.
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
                    description: The share of a GPU's memory that vLLM takes. By default 0.85, or 0.75 when colocated.
                    minimum: 0
                  engineArgs:
                    description: Further arguments for vLLM's engine, by their Python names, such as max_num_seqs.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: The engines that sample replies. If only the trainer has GPUs, they take turns with it on those.
                x-kubernetes-validations:
                - rule: '!has(self.colocate) || !self.colocate || self.gpus == 0'
                  message: 'colocated engines use the trainer''s GPUs: remove gpus, or colocate'
                - rule: '!has(self.engine) || self.engine == ''vllm'' || (self.tensorParallel == 1 && !has(self.gpuMemoryUtilization)
                    && !has(self.engineArgs))'
                  message: tensorParallel, gpuMemoryUtilization and engineArgs apply only to the vllm engine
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
              sandboxes:
                properties:
                  max:
                    description: The most that the job has at a time, in use or made ahead. By default 64.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  checkSolutions:
                    description: Whose reference solutions the preflight runs. With none, they are not run when rewards collapse
                      either. By default first.
                    enum:
                    - first
                    - all
                    - none
                    type: string
                  allowUnisolated:
                    description: 'Go on where the network is not sealed: without enforced NetworkPolicies, or locally with
                      egress or no bwrap. By default False.'
                    type: boolean
                  localImages:
                    description: 'For a local run: for each image, or for *, a folder with its unpacked files, or / for this
                      machine''s.'
                    type: object
                    additionalProperties:
                      type: string
                type: object
                description: For all sandboxes of the job.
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
              tracking:
                properties:
                  tensorboard:
                    description: '{} writes TensorBoard''s events to tensorboard/ in the run''s folder.'
                    properties: {}
                    type: object
                  mlflow:
                    properties:
                      uri:
                        maxLength: 2048
                        pattern: ^https?://[^@?#\s]+$
                        type: string
                        description: The tracking server. By default MLFLOW_TRACKING_URI.
                      experiment:
                        description: It is made if it does not exist.
                        maxLength: 256
                        minLength: 1
                        type: string
                        default: rljob
                    type: object
                    description: An MLflow server. MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and _PASSWORD, sign
                      in.
                  wandb:
                    properties:
                      project:
                        description: It is made if it does not exist.
                        maxLength: 128
                        minLength: 1
                        type: string
                        default: rljob
                      entity:
                        minLength: 1
                        type: string
                        description: A team or user. By default the key's own.
                      group:
                        minLength: 1
                        type: string
                        description: Shows runs together.
                    type: object
                    description: Weights & Biases. It needs WANDB_API_KEY, or WANDB_MODE=offline.
                type: object
                description: Trackers that get the run's metrics. One that is down never stops training.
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
                  scheduling:
                    description: How long some pods may hold GPUs while others cannot start. Then all are released, and the
                      job tries again. By default 15m.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                type: object
                description: When an attempt counts as stalled, and when a call into your code does.
              backoffLimit:
                description: How often a failed attempt is tried again. Evictions and preemptions do not count.
                maximum: 1000
                minimum: 0
                type: integer
                default: 3
              suspend:
                description: Saves the run after its current step, and frees all its pods. Setting it back resumes the run.
                type: boolean
                default: false
              activeDeadlineSeconds:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: The job fails this long after it started, or was last resumed.
              ttlSecondsAfterFinished:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: The job is deleted this long after it succeeded or failed. Its run stays.
            type: object
            x-kubernetes-validations:
            - rule: '!has(self.entrypoint) || self.mode == ''train'''
              message: 'an entrypoint decides for itself what it does: remove mode'
            - rule: '!has(self.entrypoint) || !has(self.inference) || self.inference.tensorParallel == 1'
              message: inference.tensorParallel applies only to a job without an entrypoint
            - rule: '!(has(self.from)) || !has(self.entrypoint)'
              message: from applies only to a job without an entrypoint
            - rule: '!(has(self.model)) || !has(self.entrypoint)'
              message: model applies only to a job without an entrypoint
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
              message: environments are required, unless they come from a checkpoint that from names
            - rule: '!((has(self.environments) && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo))) && (has(self.environments)
                && self.environments.exists(e, has(e.dataset) || has(e.text) || has(e.agent))))'
              message: gymnasium and pettingzoo environments cannot be mixed with those of a language model
            - rule: '!(has(self.algorithm) && has(self.algorithm.name)) || self.algorithm.name == ''ppo'' || !(has(self.environments)
                && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: 'gymnasium and pettingzoo environments are trained with ppo: set algorithm.name to that, or remove
                it'
            - rule: '!has(self.trainer) || (self.trainer.replicas == 1 && self.trainer.gpus <= 1) || !(has(self.environments)
                && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: 'gymnasium and pettingzoo environments have one learner: trainer takes one replica, and at most one
                GPU'
            - rule: '!(has(self.algorithm) && has(self.algorithm.minibatches)) || !(has(self.environments) && self.environments.exists(e,
                has(e.dataset) || has(e.text) || has(e.agent))) || self.algorithm.minibatches <= (has(self.algorithm.groupSize)
                ? self.algorithm.groupSize : 8) * (has(self.algorithm.groupsPerStep) ? self.algorithm.groupsPerStep : 16)'
              message: there are more minibatches than episodes in a step
            - rule: '!(has(self.model)) || !(has(self.environments) && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))'
              message: model applies only to a language model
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
                || has(e.agent)))'
              message: network applies only to gymnasium and pettingzoo environments
            - rule: '!(has(self.algorithm) && has(self.algorithm.transitionsPerStep)) || !(has(self.environments) && self.environments.exists(e,
                has(e.dataset) || has(e.text) || has(e.agent)))'
              message: algorithm.transitionsPerStep applies only to gymnasium and pettingzoo environments
            - rule: '!(has(self.algorithm) && has(self.algorithm.normalizeRewards)) || !(has(self.environments) && self.environments.exists(e,
                has(e.dataset) || has(e.text) || has(e.agent)))'
              message: algorithm.normalizeRewards applies only to gymnasium and pettingzoo environments
            - rule: '!(has(self.evaluation) && has(self.evaluation.video)) || !(has(self.environments) && self.environments.exists(e,
                has(e.dataset) || has(e.text) || has(e.agent)))'
              message: evaluation.video applies only to gymnasium and pettingzoo environments
            - rule: has(self.from) || has(self.model) || !(has(self.environments) && self.environments.exists(e, has(e.dataset)
                || has(e.text) || has(e.agent)))
              message: model is required, unless it comes from a checkpoint that from names
            - rule: self.mode != 'rollout' || !(has(self.environments) && self.environments.exists(e, has(e.gymnasium) ||
                has(e.pettingzoo)))
              message: mode rollout applies only to a language model
            - rule: self.mode != 'rollout' || !has(self.from)
              message: 'mode rollout has no trainer to read a checkpoint: remove from, and name that run''s export as the
                model'
            - rule: 'self.mode != ''train'' || !has(self.algorithm) || !has(self.algorithm.groupSize) || self.algorithm.groupSize
                > 1 || (has(self.algorithm.name) ? self.algorithm.name : ''grpo'') in [''ppo'', ''reinforcePlusPlus''] ||
                (has(self.algorithm.advantage) && has(self.algorithm.advantage.function)) || !((has(self.algorithm.advantage)
                && has(self.algorithm.advantage.baseline) ? self.algorithm.advantage.baseline : ''group'') in [''group'',
                ''leaveOneOut''])'
              message: 'algorithm: with a groupSize of 1 every advantage would be zero, as a reply is compared with its group:
                use 2 or more, or another advantage.baseline'
            - rule: 'self.mode != ''train'' || !has(self.algorithm) || !has(self.algorithm.groupSize) || !has(self.algorithm.groupsPerStep)
                || self.algorithm.groupSize * self.algorithm.groupsPerStep > 1 || (has(self.algorithm.name) ? self.algorithm.name
                : ''grpo'') == ''ppo'' || (has(self.algorithm.advantage) && has(self.algorithm.advantage.baseline) ? self.algorithm.advantage.baseline
                : ''group'') == ''none'''
              message: 'algorithm: with one episode a step every advantage would be zero, as there is none to compare it with'
            - rule: self.mode != 'train' || !has(self.sampling) || !has(self.sampling.temperature) || self.sampling.temperature
                > 0.0
              message: 'at sampling.temperature 0 a group''s members are all alike, so nothing can be learned: use more than
                0'
            - rule: self.mode != 'train' || !has(self.sampling) || !has(self.sampling.topK) || self.sampling.topK > 1
              message: 'with sampling.topK 1 a group''s members are all alike, so nothing can be learned: use 2 or more'
            - rule: '!has(self.sampling) || !has(self.sampling.maxNewTokens) || !has(self.model) || !has(self.model.maxLength)
                || self.sampling.maxNewTokens < self.model.maxLength'
              message: 'sampling.maxNewTokens leaves no room for a prompt within model.maxLength: lower it, or raise that'
            - rule: has(self.from) || self.mode == 'evaluate' || !has(self.environments) || self.environments.exists(e, e.weight
                > 0.0)
              message: every environment has weight 0, so there is nothing to train on
            - rule: '!has(self.environments) || self.environments.all(a, self.environments.exists_one(b, a.name == b.name))'
              message: each environment needs a name of its own
            - rule: has(self.from) || !has(self.model) || !has(self.model.toolParser) || !has(self.environments) || self.environments.exists(e,
                has(e.dataset) && has(e.dataset.tools) || has(e.agent) && has(e.agent.command))
              message: model.toolParser applies only to a data set with tools, or to an agent with a command
            - rule: has(self.from) || !has(self.sandboxes) || has(self.entrypoint) && has(self.entrypoint.sandbox) || has(self.environments)
                && self.environments.exists(e, has(e.agent) || has(e.text) && has(e.text.sandbox) || has(e.dataset) && e.dataset.rewards.exists(r,
                has(r.name) && r.name == 'code'))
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
              message: 'spec.mode cannot be edited: undo that, or start a job with a new name. spec.from lets it start from
                this one''s checkpoint'
            - rule: '[self.?seed.orValue(0)] == [oldSelf.?seed.orValue(0)]'
              message: 'spec.seed cannot be edited: undo that, or start a job with a new name. spec.from lets it start from
                this one''s checkpoint'
            - rule: '[self.?from] == [oldSelf.?from]'
              message: 'spec.from cannot be edited: undo that, or start a job with a new name. spec.from lets it start from
                this one''s checkpoint'
            - rule: '[self.?model.hasValue()] == [oldSelf.?model.hasValue()]'
              message: 'spec.model cannot be edited: undo that, or start a job with a new name. spec.from lets it start from
                this one''s checkpoint'
            - rule: '[self.?model.?revision] == [oldSelf.?model.?revision]'
              message: 'spec.model.revision cannot be edited: undo that, or start a job with a new name. spec.from lets it
                start from this one''s checkpoint'
            - rule: '[self.?model.?maxLength] == [oldSelf.?model.?maxLength]'
              message: 'spec.model.maxLength cannot be edited: undo that, or start a job with a new name. spec.from lets it
                start from this one''s checkpoint'
            - rule: '[self.?model.?lora.hasValue()] == [oldSelf.?model.?lora.hasValue()]'
              message: 'spec.model.lora cannot be edited: undo that, or start a job with a new name. spec.from lets it start
                from this one''s checkpoint'
            - rule: '[self.?model.?lora.?rank.orValue(16)] == [oldSelf.?model.?lora.?rank.orValue(16)]'
              message: 'spec.model.lora.rank cannot be edited: undo that, or start a job with a new name. spec.from lets it
                start from this one''s checkpoint'
            - rule: '[self.?model.?lora.?alpha.orValue(32)] == [oldSelf.?model.?lora.?alpha.orValue(32)]'
              message: 'spec.model.lora.alpha cannot be edited: undo that, or start a job with a new name. spec.from lets
                it start from this one''s checkpoint'
            - rule: '[self.?model.?lora.?targetModules] == [oldSelf.?model.?lora.?targetModules]'
              message: 'spec.model.lora.targetModules cannot be edited: undo that, or start a job with a new name. spec.from
                lets it start from this one''s checkpoint'
            - rule: '[self.?model.?chatTemplate] == [oldSelf.?model.?chatTemplate]'
              message: 'spec.model.chatTemplate cannot be edited: undo that, or start a job with a new name. spec.from lets
                it start from this one''s checkpoint'
            - rule: '[self.?model.?chatTemplateArgs] == [oldSelf.?model.?chatTemplateArgs]'
              message: 'spec.model.chatTemplateArgs cannot be edited: undo that, or start a job with a new name. spec.from
                lets it start from this one''s checkpoint'
            - rule: '[self.?model.?toolParser] == [oldSelf.?model.?toolParser]'
              message: 'spec.model.toolParser cannot be edited: undo that, or start a job with a new name. spec.from lets
                it start from this one''s checkpoint'
            - rule: '[self.?model.?trustRemoteCode.orValue(false)] == [oldSelf.?model.?trustRemoteCode.orValue(false)]'
              message: 'spec.model.trustRemoteCode cannot be edited: undo that, or start a job with a new name. spec.from
                lets it start from this one''s checkpoint'
            - rule: '[self.?network] == [oldSelf.?network]'
              message: 'spec.network cannot be edited: undo that, or start a job with a new name. spec.from lets it start
                from this one''s checkpoint'
            - rule: '[self.?algorithm.?name] == [oldSelf.?algorithm.?name]'
              message: 'spec.algorithm.name cannot be edited: undo that, or start a job with a new name. spec.from lets it
                start from this one''s checkpoint'
            - rule: '[self.?algorithm.?weightDecay] == [oldSelf.?algorithm.?weightDecay]'
              message: 'spec.algorithm.weightDecay cannot be edited: undo that, or start a job with a new name. spec.from
                lets it start from this one''s checkpoint'
            - rule: '[self.?algorithm.?groupSize] == [oldSelf.?algorithm.?groupSize]'
              message: 'spec.algorithm.groupSize cannot be edited: undo that, or start a job with a new name. spec.from lets
                it start from this one''s checkpoint'
            - rule: '[self.?algorithm.?groupsPerStep] == [oldSelf.?algorithm.?groupsPerStep]'
              message: 'spec.algorithm.groupsPerStep cannot be edited: undo that, or start a job with a new name. spec.from
                lets it start from this one''s checkpoint'
            - rule: '[self.?algorithm.?maxRefills] == [oldSelf.?algorithm.?maxRefills]'
              message: 'spec.algorithm.maxRefills cannot be edited: undo that, or start a job with a new name. spec.from lets
                it start from this one''s checkpoint'
            - rule: '[self.?algorithm.?epochs] == [oldSelf.?algorithm.?epochs]'
              message: 'spec.algorithm.epochs cannot be edited: undo that, or start a job with a new name. spec.from lets
                it start from this one''s checkpoint'
            - rule: '[self.?algorithm.?minibatches] == [oldSelf.?algorithm.?minibatches]'
              message: 'spec.algorithm.minibatches cannot be edited: undo that, or start a job with a new name. spec.from
                lets it start from this one''s checkpoint'
            - rule: '[self.?algorithm.?transitionsPerStep] == [oldSelf.?algorithm.?transitionsPerStep]'
              message: 'spec.algorithm.transitionsPerStep cannot be edited: undo that, or start a job with a new name. spec.from
                lets it start from this one''s checkpoint'
            - rule: '[self.?algorithm.?normalizeRewards] == [oldSelf.?algorithm.?normalizeRewards]'
              message: 'spec.algorithm.normalizeRewards cannot be edited: undo that, or start a job with a new name. spec.from
                lets it start from this one''s checkpoint'
            - rule: '[self.?algorithm.?advantage] == [oldSelf.?algorithm.?advantage]'
              message: 'spec.algorithm.advantage cannot be edited: undo that, or start a job with a new name. spec.from lets
                it start from this one''s checkpoint'
            - rule: '[self.?algorithm.?loss] == [oldSelf.?algorithm.?loss]'
              message: 'spec.algorithm.loss cannot be edited: undo that, or start a job with a new name. spec.from lets it
                start from this one''s checkpoint'
            - rule: '[self.?algorithm.?critic.?clip] == [oldSelf.?algorithm.?critic.?clip]'
              message: 'spec.algorithm.critic.clip cannot be edited: undo that, or start a job with a new name. spec.from
                lets it start from this one''s checkpoint'
            - rule: '[self.?algorithm.?critic.?warmupSteps] == [oldSelf.?algorithm.?critic.?warmupSteps]'
              message: 'spec.algorithm.critic.warmupSteps cannot be edited: undo that, or start a job with a new name. spec.from
                lets it start from this one''s checkpoint'
            - rule: '[self.?sampling] == [oldSelf.?sampling]'
              message: 'spec.sampling cannot be edited: undo that, or start a job with a new name. spec.from lets it start
                from this one''s checkpoint'
            - rule: '[self.?code.hasValue()] == [oldSelf.?code.hasValue()]'
              message: 'spec.code cannot be edited: undo that, or start a job with a new name. spec.from lets it start from
                this one''s checkpoint'
            - rule: '[self.?code.?configMap] == [oldSelf.?code.?configMap]'
              message: 'spec.code.configMap cannot be edited: undo that, or start a job with a new name. spec.from lets it
                start from this one''s checkpoint'
            - rule: '[self.?code.?requirements] == [oldSelf.?code.?requirements]'
              message: 'spec.code.requirements cannot be edited: undo that, or start a job with a new name. spec.from lets
                it start from this one''s checkpoint'
            - rule: '[self.?entrypoint] == [oldSelf.?entrypoint]'
              message: 'spec.entrypoint cannot be edited: undo that, or start a job with a new name. spec.from lets it start
                from this one''s checkpoint'
            - rule: (!has(oldSelf.environments) || oldSelf.environments.all(e, e.weight == 0.0 || (has(self.environments)
                && self.environments.exists(o, o.name == e.name)))) && (!has(self.environments) || self.environments.all(e,
                e.weight == 0.0 || (has(oldSelf.environments) && oldSelf.environments.exists(o, o.name == e.name))))
              message: 'of spec.environments only one of weight 0 can be added or removed: undo that, or start a job with
                a new name. spec.from lets it start from this one''s checkpoint'
          status:
            description: Where the run stands.
            properties:
              step:
                description: The last finished step.
                maximum: 9007199254740992
                minimum: 0
                type: integer
              lastStepTime:
                format: date-time
                type: string
                description: When that step finished.
              reward:
                type: number
                description: That step's mean episode reward.
              trend:
                properties:
                  rewards:
                    description: The reward so far, as the means of up to 40 equal spans of steps.
                    items:
                      type: number
                    maxItems: 40
                    type: array
                  secondsPerStep:
                    description: Of late, with evaluations and saves.
                    minimum: 0
                    type: number
                  trainerIdle:
                    maximum: 1
                    minimum: 0
                    type: number
                    description: The share of all steps' time in which the trainer neither learned nor sent weights.
                  enginesIdle:
                    maximum: 1
                    minimum: 0
                    type: number
                    description: The share of all steps' time in which an engine had no request, as a mean over the engines.
                required:
                - secondsPerStep
                type: object
                description: How the run has gone so far.
              evaluation:
                properties:
                  first:
                    properties:
                      reward:
                        description: The mean reward, with each faulted episode as a failure.
                        type: number
                      scored:
                        description: Episodes that got a reward.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      faulted:
                        description: Episodes on which your code failed.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      lost:
                        description: Episodes that are left out, because the infrastructure failed each time they were played.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      passAt:
                        maxProperties: 32
                        type: object
                        description: pass@k by k, where success is defined.
                        additionalProperties:
                          type: number
                      step:
                        description: The step after which it ran. 0 is before training.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      metric:
                        type: number
                        description: The value of evaluation.metric, if that is not the reward.
                      benchmarks:
                        maxProperties: 64
                        type: object
                        description: The environments of weight 0, which the figures beside them leave out.
                        additionalProperties:
                          properties:
                            reward:
                              description: The mean reward, with each faulted episode as a failure.
                              type: number
                            scored:
                              description: Episodes that got a reward.
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            faulted:
                              description: Episodes on which your code failed.
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            lost:
                              description: Episodes that are left out, because the infrastructure failed each time they were
                                played.
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            passAt:
                              maxProperties: 32
                              type: object
                              description: pass@k by k, where success is defined.
                              additionalProperties:
                                type: number
                          required: &id005
                          - reward
                          - scored
                          - faulted
                          type: object
                    required: &id006
                    - reward
                    - scored
                    - faulted
                    - step
                    type: object
                    description: The evaluation before training.
                  last:
                    properties:
                      reward:
                        description: The mean reward, with each faulted episode as a failure.
                        type: number
                      scored:
                        description: Episodes that got a reward.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      faulted:
                        description: Episodes on which your code failed.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      lost:
                        description: Episodes that are left out, because the infrastructure failed each time they were played.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      passAt:
                        maxProperties: 32
                        type: object
                        description: pass@k by k, where success is defined.
                        additionalProperties:
                          type: number
                      step:
                        description: The step after which it ran. 0 is before training.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      metric:
                        type: number
                        description: The value of evaluation.metric, if that is not the reward.
                      benchmarks:
                        maxProperties: 64
                        type: object
                        description: The environments of weight 0, which the figures beside them leave out.
                        additionalProperties:
                          properties:
                            reward:
                              description: The mean reward, with each faulted episode as a failure.
                              type: number
                            scored:
                              description: Episodes that got a reward.
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            faulted:
                              description: Episodes on which your code failed.
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            lost:
                              description: Episodes that are left out, because the infrastructure failed each time they were
                                played.
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            passAt:
                              maxProperties: 32
                              type: object
                              description: pass@k by k, where success is defined.
                              additionalProperties:
                                type: number
                          required: *id005
                          type: object
                    required: *id006
                    type: object
                    description: The newest evaluation.
                  best:
                    properties:
                      reward:
                        description: The mean reward, with each faulted episode as a failure.
                        type: number
                      scored:
                        description: Episodes that got a reward.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      faulted:
                        description: Episodes on which your code failed.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      lost:
                        description: Episodes that are left out, because the infrastructure failed each time they were played.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      passAt:
                        maxProperties: 32
                        type: object
                        description: pass@k by k, where success is defined.
                        additionalProperties:
                          type: number
                      step:
                        description: The step after which it ran. 0 is before training.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      metric:
                        type: number
                        description: The value of evaluation.metric, if that is not the reward.
                      benchmarks:
                        maxProperties: 64
                        type: object
                        description: The environments of weight 0, which the figures beside them leave out.
                        additionalProperties:
                          properties:
                            reward:
                              description: The mean reward, with each faulted episode as a failure.
                              type: number
                            scored:
                              description: Episodes that got a reward.
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            faulted:
                              description: Episodes on which your code failed.
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            lost:
                              description: Episodes that are left out, because the infrastructure failed each time they were
                                played.
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            passAt:
                              maxProperties: 32
                              type: object
                              description: pass@k by k, where success is defined.
                              additionalProperties:
                                type: number
                          required: *id005
                          type: object
                    required: *id006
                    type: object
                    description: The earliest with the highest evaluation.metric, of those that lost no episode and are scored
                      as the last is.
                required:
                - first
                - last
                type: object
                description: Rewards on held-out tasks.
              checkpoint:
                properties:
                  latest:
                    properties:
                      step:
                        description: The last step in it.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      uri:
                        description: 'Where it is: a path, pvc://CLAIM/PATH or s3://BUCKET/PATH.'
                        maxLength: 4096
                        type: string
                    required: &id007
                    - step
                    - uri
                    type: object
                    description: The newest checkpoint.
                  best:
                    properties:
                      step:
                        description: The last step in it.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      uri:
                        description: 'Where it is: a path, pvc://CLAIM/PATH or s3://BUCKET/PATH.'
                        maxLength: 4096
                        type: string
                    required: *id007
                    type: object
                    description: The checkpoint with the best evaluation.
                required:
                - latest
                type: object
                description: What is saved.
              changes:
                description: The last five edited settings, oldest first. The run folder's run.json has them all.
                items:
                  description: A setting that was edited in the course of the run.
                  properties:
                    step:
                      description: The last step with the old value.
                      maximum: 9007199254740992
                      minimum: 0
                      type: integer
                    field:
                      description: Its path in the spec, with environments by name.
                      maxLength: 80
                      type: string
                    old:
                      description: The value until then, shortened.
                      maxLength: 32
                      type: string
                    new:
                      description: The value from then on, shortened.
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
              export:
                maxLength: 4096
                type: string
                description: 'Where the trained model is, once the job has succeeded: a path, pvc://CLAIM/PATH or s3://BUCKET/PATH.'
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
                description: When the job started, or was last resumed.
              completionTime:
                format: date-time
                type: string
                description: When it succeeded or failed.
              resolved:
                description: What the preflight decided and saw. Every attempt keeps to it.
                properties:
                  engine:
                    enum: &id009
                    - vllm
                    - transformers
                    type: string
                    description: For a language model, the inference engine.
                  zero:
                    description: For a language model, the ZeRO stage.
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
                  trainedParameters:
                    description: How many of those, or of the adapters' and the critic's, the optimizer changes.
                    type: integer
                  needs:
                    description: An estimate of what one pod of each worker group uses. The job has these groups, with these
                      requests.
                    type: object
                    additionalProperties:
                      properties:
                        gpuMib:
                          description: On each of its GPUs.
                          type: integer
                        memoryMib:
                          description: Of the host.
                          type: integer
                        diskMib:
                          description: For the model's files, unless those are on a volume.
                          type: integer
                      required: &id010
                      - memoryMib
                      type: object
                  revision:
                    type: string
                    description: The model's commit on the hub.
                  modelDigest:
                    description: A fingerprint of the model's files, or of the network and its spaces.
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
                  rules:
                    description: The edition of the rules for reading data that the run started with. It keeps to them, and
                      so to its tasks.
                    type: integer
                  withoutSuccess:
                    description: The environments whose only reward turned out not to check the answer, and that so have no
                      pass@k.
                    items:
                      type: string
                    type: array
                  paused:
                    description: The environments of weight 0 that were trained on earlier. Only their held-out tasks are
                      evaluated.
                    items:
                      type: string
                    type: array
                  toolTokens:
                    description: If any environment has tools, what they add to each one's prompts.
                    items:
                      type: integer
                    type: array
                  origin:
                    properties:
                      step:
                        description: The last step in it.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      uri:
                        description: 'Where it is: a path, pvc://CLAIM/PATH or s3://BUCKET/PATH.'
                        maxLength: 4096
                        type: string
                    required: *id007
                    type: object
                    description: The checkpoint that spec.from came to.
                  image:
                    type: string
                    description: The digest of the image that the preflight ran in, if its registry gave one.
                  movablePorts:
                    description: Whether that image's driver can be told which ports to use.
                    type: boolean
                required: &id011
                - parameters
                - trainedParameters
                - modelDigest
                - dataDigests
                type: object
              attempt:
                description: The operator's notes on the current try.
                properties:
                  number:
                    description: Counts from 1. Training goes on with the number that the preflight passed with.
                    type: integer
                  edition:
                    type: string
                    description: A fingerprint of the spec that this try runs.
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
                    required: &id008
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
                  admission:
                    properties:
                      time:
                        description: When it was seen.
                        format: date-time
                        type: string
                      generation:
                        description: Of the RayCluster. Each preemption and each admission raises it.
                        type: integer
                    required:
                    - time
                    - generation
                    type: object
                    description: For a job in a queue, once its RayCluster may have pods.
                  keptCluster:
                    properties:
                      attempt:
                        description: The attempt that made it.
                        type: integer
                      podsUntil:
                        format: date-time
                        type: string
                        description: Those of its pods that were made until then ended with the preemption.
                    required:
                    - attempt
                    type: object
                    description: After a preemption the RayCluster stays, and so keeps its place in the queue.
                  evictions:
                    description: Earlier tries in a row that were evicted before they had saved anything.
                    type: integer
                  savesEarly:
                    description: Whether the try before this one lost steps to an eviction.
                    type: boolean
                  waitingSince:
                    format: date-time
                    type: string
                    description: Since when one of its pods has been unable to start.
                type: object
              edit:
                description: An edit that is being tried, or was refused.
                properties:
                  edition:
                    description: A fingerprint of the edited spec.
                    type: string
                  generation:
                    description: Of the job, when the edit was first seen.
                    type: integer
                  refusal:
                    properties:
                      reason:
                        description: Why, in one word.
                        type: string
                      message:
                        description: Why, in a sentence.
                        type: string
                    required: *id008
                    type: object
                    description: Why it was not taken.
                  fallback:
                    description: Once it has been taken, what the job ran before.
                    properties:
                      edition:
                        description: A fingerprint of the earlier spec.
                        type: string
                      resolved:
                        description: What its preflight had decided.
                        properties:
                          engine:
                            enum: *id009
                            type: string
                            description: For a language model, the inference engine.
                          zero:
                            description: For a language model, the ZeRO stage.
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
                          trainedParameters:
                            description: How many of those, or of the adapters' and the critic's, the optimizer changes.
                            type: integer
                          needs:
                            description: An estimate of what one pod of each worker group uses. The job has these groups,
                              with these requests.
                            type: object
                            additionalProperties:
                              properties:
                                gpuMib:
                                  description: On each of its GPUs.
                                  type: integer
                                memoryMib:
                                  description: Of the host.
                                  type: integer
                                diskMib:
                                  description: For the model's files, unless those are on a volume.
                                  type: integer
                              required: *id010
                              type: object
                          revision:
                            type: string
                            description: The model's commit on the hub.
                          modelDigest:
                            description: A fingerprint of the model's files, or of the network and its spaces.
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
                          rules:
                            description: The edition of the rules for reading data that the run started with. It keeps to
                              them, and so to its tasks.
                            type: integer
                          withoutSuccess:
                            description: The environments whose only reward turned out not to check the answer, and that so
                              have no pass@k.
                            items:
                              type: string
                            type: array
                          paused:
                            description: The environments of weight 0 that were trained on earlier. Only their held-out tasks
                              are evaluated.
                            items:
                              type: string
                            type: array
                          toolTokens:
                            description: If any environment has tools, what they add to each one's prompts.
                            items:
                              type: integer
                            type: array
                          origin:
                            properties:
                              step:
                                description: The last step in it.
                                maximum: 9007199254740992
                                minimum: 0
                                type: integer
                              uri:
                                description: 'Where it is: a path, pvc://CLAIM/PATH or s3://BUCKET/PATH.'
                                maxLength: 4096
                                type: string
                            required: *id007
                            type: object
                            description: The checkpoint that spec.from came to.
                          image:
                            type: string
                            description: The digest of the image that the preflight ran in, if its registry gave one.
                          movablePorts:
                            description: Whether that image's driver can be told which ports to use.
                            type: boolean
                        required: *id011
                        type: object
                      export:
                        type: string
                        description: Its trained model, if it had succeeded.
                      succeeded:
                        description: Whether it had.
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
                description: The size that the preflight found the job's own claim to need.
              lease:
                type: string
                description: NAMESPACE/NAME of the Lease of the operator that keeps this status current.
              history:
                description: How the last five earlier attempts ended, oldest first.
                items:
                  properties:
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, in a sentence.
                      type: string
                    attempt:
                      description: Its number.
                      type: integer
                    stage:
                      description: How far it got.
                      enum:
                      - preflight
                      - training
                      type: string
                    step:
                      description: The last step that it finished.
                      type: integer
                    time:
                      description: When it was seen to have ended.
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
              usage:
                properties:
                  gpuHours:
                    description: Over all attempts, from when a pod had its node until it ended.
                    type: number
                  gpus:
                    description: How many it has held since countedUntil.
                    type: integer
                  countedUntil:
                    description: What followed this moment is not yet in gpuHours.
                    format: date-time
                    type: string
                required:
                - countedUntil
                type: object
                description: The GPUs that the job has held, if any.
              conditions:
                description: For kubectl wait.
                items:
                  properties:
                    type:
                      description: Complete, Failed, Suspended, Durable, or one that tells of trouble, such as Degraded or
                        FlatReward.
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
        x-kubernetes-validations:
        - rule: '!has(oldSelf.spec.steps) || (has(self.spec.steps) && self.spec.steps >= oldSelf.spec.steps) || oldSelf.?status.?edit.hasValue()'
          message: spec.steps can only be raised
        - rule: ([self.spec.?storage.?claimName] == [oldSelf.spec.?storage.?claimName] && [self.spec.?storage.?uri] == [oldSelf.spec.?storage.?uri]
            && [self.spec.?storage.?folder] == [oldSelf.spec.?storage.?folder] && [self.spec.?storage.?storageClassName] ==
            [oldSelf.spec.?storage.?storageClassName] && [self.spec.?storage.?ephemeral] == [oldSelf.spec.?storage.?ephemeral])
            || oldSelf.?status.?reason.orValue('') == 'NoStorage'
          message: 'of spec.storage only size and retain can be edited. To move the run, start a job with spec.from: {job:
            NAME, resume: true}'
