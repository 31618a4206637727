{{- $name := include "rljob.name" . }}
{{- define "rljob.jobRules" }}
  # It deletes a job only for ttlSecondsAfterFinished, and makes and suspends only a sweep's trials.
  - apiGroups: [rljob.dev]
    resources: [rljobs]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [rljob.dev]
    resources: [rlsweeps]
    verbs: [get, list, watch]
  - apiGroups: [rljob.dev]
    resources: [rljobs/status, rlsweeps/status]
    verbs: [update]
  - apiGroups: [ray.io]
    resources: [rayclusters]
    verbs: [list, watch, create, delete]
  # A patch ends a replaced driver without deleting its logs, or changes a sandbox's egress.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, patch, delete]
  # Where a pod has many containers, only its log has its whole outcome.
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # A patch frees a run's claim from its job, or updates the run's record. It deletes only a claim that holds nothing.
  - apiGroups: [""]
    resources: [configmaps, persistentvolumeclaims]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, delete]
  - apiGroups: [""]
    resources: [limitranges, resourcequotas]
    verbs: [list]
  # Only an Event says which volume cannot be mounted.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, create, patch, delete]
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads, localqueues]
    verbs: [get, list]
{{- end }}
{{/* Takes a list: the context, Role or ClusterRole, its name, and for a Role its namespace. */}}
{{- define "rljob.bound" }}
{{- $root := first . }}
{{- $kind := index . 1 }}
{{- $metadata := dict "name" (index . 2) "labels" (include "rljob.labels" $root | fromYaml) }}
{{- if eq $kind "Role" }}{{ $_ := set $metadata "namespace" (last .) }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ index . 2 }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "rljob.name" $root }}, namespace: {{ $root.Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
{{- include "rljob.bound" (list . "ClusterRole" $name) }}
rules:
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list]
  # To notice a KubeRay that is installed later.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
{{- if .Values.namespaces }}
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
{{- else }}
{{- include "rljob.jobRules" . }}
{{- end }}
{{- range .Values.namespaces | default list | uniq }}
{{- include "rljob.bound" (list $ "Role" (printf "%s-jobs" $name) .) }}
rules: {{- include "rljob.jobRules" $ }}
{{- end }}
{{- include "rljob.bound" (list . "Role" $name .Release.Namespace) }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ $name }}-key]
    verbs: [get]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
  # Creating cannot be limited to a name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
