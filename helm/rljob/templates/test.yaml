{{- $served := dict "name" "RLJOB_NAMESPACE" "value" (.Values.namespaces | default (list .Release.Namespace) | first) }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name | trunc 50 | trimSuffix "-" }}-test
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rljob.hookLabels" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
    linkerd.io/inject: disabled
spec:
  serviceAccountName: {{ include "rljob.name" . }}
  restartPolicy: Never
  {{- include "rljob.pod" . | nindent 2 }}
      command: [python, -m, rljob_operator.hooks, test]
      env: {{ append (.Values.operator.env | default list) $served | toJson }}
