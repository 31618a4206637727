{{- define "rljob.name" -}}
{{ .Release.Name | trunc 50 | trimSuffix "-" }}-operator
{{- end }}

{{- define "rljob.selector" -}}
app.kubernetes.io/name: rljob-operator
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "rljob.labels" -}}
{{ include "rljob.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes a list: the context, and "operator" or "workload". */}}
{{- define "rljob.image" -}}
{{- $root := first . -}}
{{ $root.Values.registry | default "localhost" | trimSuffix "/" }}/rljob-{{ last . }}:{{ $root.Chart.AppVersion }}
{{- end }}

{{- define "rljob.operatorImage" -}}
{{ .Values.operator.image | default (include "rljob.image" (list . "operator")) }}
{{- end }}

{{/* OpenShift gives each namespace a range of users, and refuses any other. */}}
{{- define "rljob.assignsUsers" -}}
{{- $told := .Values.assignsUsers | toString -}}
{{ if or (eq $told "true") (and (ne $told "false") (.Capabilities.APIVersions.Has "security.openshift.io/v1")) }}true{{ end }}
{{- end }}

{{- define "rljob.sandboxes" -}}
{{- $helper := dict "helper" (dict "image" (include "rljob.operatorImage" .)) -}}
{{- if include "rljob.assignsUsers" . }}{{ $_ := set $helper "assignsUsers" true }}{{ end -}}
{{- toJson (merge (deepCopy .Values.sandboxPolicy) $helper) | replace "$" "$$" -}}
{{- end }}

{{- define "rljob.defaults" -}}
{{- $defaults := deepCopy .Values.defaults -}}
{{- $image := dict "image" (include "rljob.image" (list . "workload")) -}}
{{- $_ := set $defaults "pod" (merge ($defaults.pod | default dict) $image) -}}
{{- if not (has .Values.logFormat (list "text" "json")) }}{{ fail "logFormat must be text or json" }}{{ end -}}
{{- if eq .Values.logFormat "json" -}}
{{- $_ := set $defaults.pod "env" (append ($defaults.pod.env | default list) (dict "name" "RLJOB_LOG_FORMAT" "value" "json")) -}}
{{- end -}}
{{- if include "rljob.assignsUsers" . -}}
{{- $template := $defaults.pod.template | default dict -}}
{{- $spec := $template.spec | default dict -}}
{{- $security := $spec.securityContext | default dict -}}
{{- range list "runAsUser" "runAsGroup" "fsGroup" }}{{ if not (hasKey $security .) }}{{ $_ := set $security . nil }}{{ end }}{{ end -}}
{{- $_ := set $defaults.pod "template" (set $template "spec" (set $spec "securityContext" $security)) -}}
{{- end -}}
{{- if not $defaults.storage }}{{ $_ := unset $defaults "storage" }}{{ end -}}
{{/* Kubernetes would expand $(NAME) here, and not in the job's pods. */}}
{{- toJson $defaults | replace "$" "$$" -}}
{{- end }}

{{/* On unless it is false, since helm upgrade --reuse-values leaves out values that a chart has gained. */}}
{{- define "rljob.on" -}}
{{ if ne (toString .) "false" }}true{{ end }}
{{- end }}

{{/* What the operator's pods and the hooks' have in common. It ends within the one container. */}}
{{- define "rljob.pod" -}}
securityContext:
  runAsNonRoot: true
  {{- if not (include "rljob.assignsUsers" .) }}
  runAsUser: 1000
  runAsGroup: 1000
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.operator.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
imagePullSecrets: {{ toJson .Values.operator.imagePullSecrets }}
nodeSelector: {{ toJson .Values.operator.nodeSelector }}
tolerations: {{ toJson .Values.operator.tolerations }}
volumes: {{ toJson .Values.operator.volumes }}
containers:
  - name: operator
    image: {{ include "rljob.operatorImage" . | quote }}
    resources: {{ toJson .Values.operator.resources }}
    volumeMounts: {{ toJson .Values.operator.volumeMounts }}
    terminationMessagePolicy: FallbackToLogsOnError
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
{{- end }}

{{/* A mesh's sidecar would keep a hook running. */}}
{{- define "rljob.hookLabels" -}}
app.kubernetes.io/name: rljob-hook
app.kubernetes.io/instance: {{ .Release.Name }}
sidecar.istio.io/inject: "false"
{{- end }}
