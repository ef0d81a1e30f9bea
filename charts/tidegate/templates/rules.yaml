{{- if not .Values.rules.existingConfigMap -}}
apiVersion: v1
kind: ConfigMap
{{ include "tidegate.metadata" (list . "-rules") }}
data:
  {{- .Values.rules.files | default (dict "api.yaml" (.Files.Get "files/sample-rules.yaml")) | toYaml | nindent 2 }}
{{- end }}
