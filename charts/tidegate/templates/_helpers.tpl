{{/* Names and labels that the resources share. */}}

{{/* At most 54 characters, which leaves room for the suffix of the headless Service. */}}
{{- define "tidegate.name" -}}
{{- $name := ternary .Release.Name (printf "%s-tidegate" .Release.Name) (contains "tidegate" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{- define "tidegate.selector" -}}
app: {{ include "tidegate.name" . }}
{{- end }}

{{- define "tidegate.labels" -}}
{{ include "tidegate.selector" . }}
app.kubernetes.io/name: tidegate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* A resource's metadata. Takes the root context, a suffix for the name and, optionally, more labels. */}}
{{- define "tidegate.metadata" -}}
{{- $root := index . 0 -}}
metadata:
  name: {{ include "tidegate.name" $root }}{{ index . 1 }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- merge (include "tidegate.labels" $root | fromYaml) (slice . 2 | first | default dict) | toYaml | nindent 4 }}
{{- end }}

{{/* The Secret with Redis's password, or nothing. */}}
{{- define "tidegate.redisSecret" -}}
{{- if .Values.redis.auth }}{{ include "tidegate.name" . }}-redis{{ else }}{{ .Values.redis.existingSecret }}{{ end -}}
{{- end }}

{{/* The Secret with the admin tokens, or nothing. */}}
{{- define "tidegate.adminSecret" -}}
{{- if .Values.admin.token }}{{ include "tidegate.name" . }}-admin{{ else }}{{ .Values.admin.existingSecret }}{{ end -}}
{{- end }}
