{{- $served := dict "name" "RLJOB_SERVED_NAMESPACES" "value" (.Values.namespaces | default list | uniq | join " ") }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name | trunc 50 | trimSuffix "-" }}-keep-runs
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rljob.hookLabels" . | nindent 4 }}
  annotations:
    helm.sh/hook: post-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{- include "rljob.hookLabels" . | nindent 8 }}
      annotations: {linkerd.io/inject: disabled}
    spec:
      serviceAccountName: {{ include "rljob.name" . }}
      restartPolicy: Never
      {{- include "rljob.pod" . | nindent 6 }}
          command: [python, -m, rljob_operator.hooks, runs]
          env: {{ append (.Values.operator.env | default list) $served | toJson }}
