# Where images/build put the two images, such as registry.example.com/team.
# Leave it empty for images that were loaded into the nodes, as with kind.
registry: ""

# The namespaces whose jobs it serves, which must exist. With none, it serves them all.
namespaces: []

# Whether installing and upgrading run a Job that brings the CRDs up to date. Uninstalling never removes them.
upgradeCrds: true

# Whether the built-in roles view, edit and admin get rights to RLJobs and RLSweeps.
aggregateRoles: true

# Whether each job gets NetworkPolicies that keep other pods out. Sandboxes get theirs regardless.
networkPolicies: true

# Whether the cluster picks each pod's user, so that the chart and the jobs name none. auto means on OpenShift.
assignsUsers: auto

operator:
  # One acts, and the others wait for its Lease.
  replicas: 2
  priorityClassName: ""
  # By default REGISTRY/rljob-operator:VERSION.
  image: ""
  imagePullSecrets: []
  resources:
    # With much less CPU, a busy node starves the leader until it loses its Lease.
    requests: {cpu: 250m, memory: 128Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  env: []
  volumes: []
  volumeMounts: []

# For every job. A job keeps the defaults that it started with.
defaults:
  # As an RLJob's spec.pod, which is merged over this. The image is by default REGISTRY/rljob-workload:VERSION.
  pod: {}
  # As an RLJob's spec.storage, for jobs that name none. A claim must exist in each job's namespace.
  storage: {}
  # A job's own claim follows the preflight's estimate, and has at least this size. It outlives the job.
  claimSize: 20Gi
  # For each role, as its `resources` in a job. No default lowers the preflight's estimate of memory or disk.
  resources:
    driver: {}
    trainer: {}
    inference: {}
    rollout: {}

sandboxPolicy:
  # The most sandbox pods of all jobs together, and how many are made in a second. Jobs share both evenly.
  total: 1000
  perSecond: 20
  # The most that one sandbox may be limited to.
  maxResources: {cpu: 16, memory: 64Gi, ephemeral-storage: 100Gi}
  # Whether a job may set sandbox.runAsUser to 0. Its namespace must then admit the baseline Pod Security level.
  allowRoot: false
  # Whether a job may open its sandboxes to the internet, and to the addresses in its sandbox.egress.allow.
  allowEgress: false
  # What "internet" leaves out. Add the cluster's own ranges if they are not among these.
  barred: [10.0.0.0/8, 100.64.0.0/10, 168.63.129.16/32, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16, 198.18.0.0/15,
    240.0.0.0/4, "fc00::/7", "fe80::/10"]
  # Whether jobs may run sandboxes although the cluster's network plugin enforces no NetworkPolicy.
  allowUnisolated: false
  # The init container that brings the helper: image, env, volumes and volumeMounts. By default the operator's image.
  helper: {}

# text or json, for the operator and for every job.
logFormat: text

monitoring:
  # These three need the Prometheus Operator.
  # PodMonitors for the drivers and the operator.
  podMonitors: false
  # A Service and a ServiceMonitor for the operator, in place of its PodMonitor.
  serviceMonitor: false
  alerts: false
  # A ConfigMap with the label that Grafana's sidecar looks for.
  dashboard: false
  # For all of those, such as the release label by which a Prometheus selects them.
  labels: {}
