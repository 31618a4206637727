{{- $roles := dict "viewer" (list "view") "editor" (list "edit" "admin") }}
{{- range $role, $builtIn := $roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
  labels:
    {{- include "rljob.labels" $ | nindent 4 }}
    {{- range include "rljob.on" $.Values.aggregateRoles | empty | ternary list $builtIn }}
    rbac.authorization.k8s.io/aggregate-to-{{ . }}: "true"
    {{- end }}
rules:
  - apiGroups: [rljob.dev]
    resources: [rljobs, rlsweeps]
    verbs: [get, list, watch{{ if eq $role "editor" }}, create, update, patch, delete, deletecollection{{ end }}]
  - apiGroups: [rljob.dev]
    resources: [rljobs/status, rlsweeps/status]
    verbs: [get]
{{- end }}
