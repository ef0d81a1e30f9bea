{{- with .Values.redis.auth }}
---
apiVersion: v1
kind: Secret
{{ include "tidegate.metadata" (list $ "-redis") }}
data:
  {{ $.Values.redis.existingSecretKey | quote }}: {{ b64enc . | quote }}
{{- end }}
{{- with .Values.admin.token }}
---
apiVersion: v1
kind: Secret
{{ include "tidegate.metadata" (list $ "-admin") }}
data:
  token: {{ b64enc . | quote }}
  {{- with $.Values.admin.readToken }}
  read-token: {{ b64enc . | quote }}
  {{- end }}
{{- end }}
