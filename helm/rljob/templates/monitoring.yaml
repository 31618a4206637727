{{- $name := include "rljob.name" . }}
{{- define "rljob.monitoringMetadata" }}
  namespace: {{ .Release.Namespace }}
  labels: {{- merge (dict) .Values.monitoring.labels (include "rljob.labels" . | fromYaml) | toYaml | nindent 4 }}
{{- end }}
{{- define "rljob.operatorEndpoint" }}
    - port: metrics
      honorLabels: true
      # So that a job's series outlast the replica that leads.
      metricRelabelings:
        - {sourceLabels: [__name__], regex: rljob_job_.*, targetLabel: instance, replacement: rljob-operator}
        - {regex: pod, action: labeldrop}
{{- end }}
{{- if .Values.monitoring.serviceMonitor }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  {{- include "rljob.monitoringMetadata" . }}
spec:
  clusterIP: None
  selector: {{- include "rljob.selector" . | nindent 4 }}
  ports: [{name: metrics, port: 8080}]
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  {{- include "rljob.monitoringMetadata" . }}
spec:
  selector:
    matchLabels: {{- include "rljob.selector" . | nindent 6 }}
  endpoints: {{- include "rljob.operatorEndpoint" . }}
{{- else if .Values.monitoring.podMonitors }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  {{- include "rljob.monitoringMetadata" . }}
spec:
  selector:
    matchLabels: {{- include "rljob.selector" . | nindent 6 }}
  podMetricsEndpoints: {{- include "rljob.operatorEndpoint" . }}
{{- end }}
{{- if .Values.monitoring.podMonitors }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-drivers
  {{- include "rljob.monitoringMetadata" . }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels: {rljob.dev/role: driver}
  sampleLimit: 5000
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_controller_name], targetLabel: rljob}
        - {sourceLabels: [__meta_kubernetes_pod_annotation_rljob_dev_job_name], regex: (.+), targetLabel: rljob}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  {{- include "rljob.monitoringMetadata" . }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  {{- include "rljob.monitoringMetadata" . }}
    grafana_dashboard: "1"
data:
  rljob.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
