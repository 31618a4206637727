# The registry that images/build pushed the two images to, such as registry.example.com/team.
# Leave it empty for images that were loaded into the nodes, as with kind.
registry: ""

# The namespaces that the operator watches. They must exist. If the list is empty, it watches all namespaces.
namespaces: []

# Whether helm install and helm upgrade run a Job that updates the CRDs. Uninstalling never removes them.
upgradeCrds: true

# Whether the built-in roles view, edit and admin get access to RLJobs and RLSweeps.
aggregateRoles: true

# Whether each job gets NetworkPolicies that block traffic from other pods. Sandboxes always get NetworkPolicies.
networkPolicies: true

# Whether the cluster assigns each pod's user ID, in which case the chart and the jobs set none. auto is true on OpenShift.
assignsUsers: auto

operator:
  # One replica is elected leader through a Lease, and the others stand by.
  replicas: 2
  priorityClassName: ""
  # By default REGISTRY/rljob-operator:VERSION.
  image: ""
  imagePullSecrets: []
  resources:
    # With a much lower CPU request, a busy node can starve the leader until it loses its Lease.
    requests: {cpu: 250m, memory: 128Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  env: []
  volumes: []
  volumeMounts: []

# Defaults for every job. A job keeps the defaults that it started with.
defaults:
  # Same fields as an RLJob's spec.pod, which is merged over this. The default image is REGISTRY/rljob-workload:VERSION.
  pod: {}
  # Same fields as an RLJob's spec.storage, for jobs that set none. A PVC named here must exist in each job's namespace.
  storage: {}
  # The minimum size of a job's own PVC, which is sized from the preflight's estimate and outlives the job.
  claimSize: 20Gi
  # Same fields as an RLJob's spec.modelCache: a ReadWriteMany volume into which each model is downloaded once.
  # Either claimName, which must exist in each job's namespace, or storageClassName and size.
  modelCache: {}
  # Same fields as each role's `resources` in a job. These never lower the preflight's estimate of memory or disk.
  resources:
    driver: {}
    trainer: {}
    inference: {}
    rollout: {}
    reward: {}
    teacher: {}

sandboxPolicy:
  # The maximum number of sandbox pods across all jobs, and of pods created per second. Jobs share both evenly.
  total: 1000
  perSecond: 20
  # The highest resource limits that one sandbox may have.
  maxResources: {cpu: 16, memory: 64Gi, ephemeral-storage: 100Gi}
  # Whether a job may set sandbox.runAsUser to 0. Its namespace must then allow the baseline Pod Security level.
  allowRoot: false
  # Whether a job may give its sandboxes egress to the internet, and to the addresses in its sandbox.egress.allow.
  allowEgress: false
  # The address ranges that "internet" egress excludes. Add the cluster's own ranges if these do not cover them.
  barred: [10.0.0.0/8, 100.64.0.0/10, 168.63.129.16/32, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16, 198.18.0.0/15,
    240.0.0.0/4, "fc00::/7", "fe80::/10"]
  # Whether jobs may run sandboxes even if the cluster's network plugin does not enforce NetworkPolicies.
  allowUnisolated: false
  # The init container that copies in the sandbox helper: image, env, volumes and volumeMounts.
  # The default image is the operator's.
  helper: {}

# text or json, for the operator and for every job.
logFormat: text

monitoring:
  # podMonitors, serviceMonitor and alerts need the Prometheus Operator.
  # PodMonitors for the drivers and the operator.
  podMonitors: false
  # A Service and a ServiceMonitor for the operator, instead of its PodMonitor.
  serviceMonitor: false
  alerts: false
  # The Grafana dashboard, in a ConfigMap with the label that Grafana's sidecar looks for.
  dashboard: false
  # Extra labels for all of these objects, such as the release label that your Prometheus selects on.
  labels: {}
