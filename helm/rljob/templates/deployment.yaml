{{- $name := include "rljob.name" . }}
{{- $replicas := hasKey .Values.operator "replicas" | ternary .Values.operator.replicas 2 | int }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
spec:
  replicas: {{ $replicas }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  selector:
    matchLabels: {{- include "rljob.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "rljob.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "rljob.selector" . | nindent 14 }}
      {{- include "rljob.pod" . | nindent 6 }}
          command: [python, -m, rljob_operator]
          env:
            - name: RLJOB_NAME
              value: {{ $name }}
            - name: RLJOB_NAMESPACE
              value: {{ .Release.Namespace | quote }}
            - name: RLJOB_POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: RLJOB_SERVED_NAMESPACES
              value: {{ .Values.namespaces | default list | uniq | join " " | quote }}
            - name: RLJOB_NETWORK_POLICIES
              value: {{ include "rljob.on" .Values.networkPolicies | default "false" | quote }}
            - name: RLJOB_LOG_FORMAT
              value: {{ .Values.logFormat | quote }}
            - name: RLJOB_DEFAULTS
              value: {{ include "rljob.defaults" . | trim | quote }}
            - name: RLJOB_SANDBOX_POLICY
              value: {{ include "rljob.sandboxes" . | quote }}
            {{- with .Values.operator.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: health, containerPort: 8081}
          startupProbe:
            httpGet: {port: health, path: /healthz}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: {port: health, path: /healthz}
            timeoutSeconds: 10
            failureThreshold: 3
{{- if gt $replicas 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "rljob.selector" . | nindent 6 }}
{{- end }}
