# For a Prometheus without the Prometheus Operator. It does what the chart's PodMonitors do.
scrape_configs:
  - job_name: rljob-operator
    honor_labels: true  # A job's namespace is not the operator's.
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: app.kubernetes.io/name=rljob-operator}]
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics, action: keep}
    metric_relabel_configs:  # So that a job's series outlast the replica that leads.
      - {source_labels: [__name__], regex: rljob_job_.*, target_label: instance, replacement: rljob-operator}
  - job_name: rljob-drivers
    sample_limit: 5000
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: rljob.dev/role=driver}]
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics, action: keep}
      - {source_labels: [__meta_kubernetes_pod_phase], regex: Running, action: keep}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_controller_name], target_label: rljob}
      - {source_labels: [__meta_kubernetes_pod_annotation_rljob_dev_job_name], regex: (.+), target_label: rljob}
