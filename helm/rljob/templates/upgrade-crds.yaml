{{/* Takes a list: the context, and the hook's weight. A rollback leaves the CRDs as they are. */}}
{{- define "rljob.crdHook" }}
  labels: {{- include "rljob.hookLabels" (first .) | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: {{ last . | quote }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- if include "rljob.on" .Values.upgradeCrds }}
{{- $name := printf "%s-crds" (.Release.Name | trunc 50 | trimSuffix "-") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  {{- include "rljob.crdHook" (list . 0) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  {{- include "rljob.crdHook" (list . 0) }}
rules:
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [rljobs.rljob.dev, rlsweeps.rljob.dev]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  {{- include "rljob.crdHook" (list . 1) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  {{- include "rljob.crdHook" (list . 2) }}
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{- include "rljob.hookLabels" . | nindent 8 }}
      annotations: {linkerd.io/inject: disabled}
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      {{- include "rljob.pod" . | nindent 6 }}
          command: [python, -m, rljob_operator.hooks, crds]
          env: {{ toJson .Values.operator.env }}
{{- end }}
