{{- if .Values.istio.enabled -}}
{{- $istio := .Values.istio -}}
{{- $host := printf "%s.%s.svc.%s" (include "tidegate.name" .) .Release.Namespace $istio.clusterDomain -}}
{{- $claim := dict "key" "envoy.filters.http.jwt_authn" "path" (list (dict "key" "payload") (dict "key" $istio.tenantClaim)) -}}
{{- $tenant := dict "metadata" (dict "descriptor_key" "tenant" "metadata_key" $claim "default_value" "anonymous") | toJson -}}
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: {{ include "tidegate.name" . }}
  namespace: {{ $istio.namespace | quote }}
  labels:
    {{- include "tidegate.labels" . | nindent 4 }}
spec:
  workloadSelector:
    labels: {{ $istio.workloadLabels | default (dict "istio" "ingressgateway") | toJson }}
  configPatches:
    # Just before the router, and so after Istio's JWT filter.
    - applyTo: HTTP_FILTER
      match:
        context: {{ $istio.context }}
        listener:
          filterChain:
            filter:
              name: envoy.filters.network.http_connection_manager
              subFilter: {name: envoy.filters.http.router}
      patch:
        operation: INSERT_BEFORE
        value:
          name: envoy.filters.http.ratelimit
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
            domain: {{ $istio.domain | quote }}
            timeout: {{ $istio.timeout }}
            failure_mode_deny: {{ $istio.failureModeDeny }}
            enable_x_ratelimit_headers: DRAFT_VERSION_03
            response_headers_to_add:
              - header: {key: content-type, value: application/problem+json}
                append_action: OVERWRITE_IF_EXISTS_OR_ADD
            rate_limit_service:
              transport_api_version: V3
              grpc_service:
                envoy_grpc:
                  cluster_name: outbound|8081||{{ $host }}
                  authority: {{ $host }}
    - applyTo: VIRTUAL_HOST
      match:
        context: {{ $istio.context }}
      patch:
        operation: MERGE
        value:
          typed_per_filter_config:
            envoy.filters.http.ratelimit:
              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
              rate_limits:
                - actions: [{{ $tenant }}]
                {{- range $istio.routes }}
                - actions:
                    - {{ $tenant }}
                    - header_value_match:
                        descriptor_key: route
                        descriptor_value: {{ quote .name }}
                        headers: [{name: ":path", string_match: {safe_regex: {regex: {{ quote .regex }}}}}]
                {{- end }}
{{- end }}
