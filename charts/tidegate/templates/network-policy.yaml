{{- define "tidegate.from" -}}
{{- with . }}
      from:
        {{- toYaml . | nindent 8 }}
{{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "tidegate.metadata" (list . "") }}
spec:
  podSelector:
    matchLabels:
      {{- include "tidegate.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # An Envoy that is shut out lets every request pass. In Istio's ambient mode its calls arrive on 15008.
    - ports: [{port: 8081}, {port: 15008}]
      {{- include "tidegate.from" .Values.networkPolicy.grpcFrom }}
    - ports: [{port: 8080}]
      {{- include "tidegate.from" .Values.networkPolicy.httpFrom }}
    {{- if .Values.admin.expose }}
    - ports: [{port: 6070}]
      {{- include "tidegate.from" .Values.networkPolicy.adminFrom }}
    {{- end }}
{{- end }}
