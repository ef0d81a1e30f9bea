{{- include "tidegate.validate" . -}}
{{- $annotations := deepCopy .Values.podAnnotations -}}
{{- if not .Values.serviceMonitor.enabled -}}
{{- $_ := merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "8080") -}}
{{- end -}}
{{- if .Values.admin.token -}}
{{- /* The tokens are read at start, so a new one must replace the pods. */ -}}
{{- $_ := set $annotations "checksum/admin" (toJson .Values.admin | sha256sum) -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
{{ include "tidegate.metadata" (list . "") }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  # Envoy must learn of a new pod, through DNS caches, before an old one stops.
  minReadySeconds: {{ .Values.minReadySeconds }}
  progressDeadlineSeconds: {{ add .Values.minReadySeconds 600 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "tidegate.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "tidegate.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # After SHUTDOWN_DELAY, a replica answers its last calls and writes the usage that it owes to Redis.
      terminationGracePeriodSeconds: {{ add .Values.shutdownDelaySeconds 25 }}
      {{- range $field := list "serviceAccountName" "priorityClassName" "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with .Values.podSecurityContext }}
      securityContext:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.spreadOver }}
      topologySpreadConstraints:
        {{- range . }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "tidegate.selector" $ | nindent 14 }}
        {{- end }}
      {{- end }}
      containers:
        - {{ include "tidegate.container" . | indent 10 | trim }}
      volumes:
        {{- include "tidegate.volumes" . | nindent 8 }}
