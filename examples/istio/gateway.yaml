# Limits every request that enters through the ingress gateway.
# The tenant is the `tenant` claim of a verified JWT, and requests without one share the tenant `anonymous`.
# It expects the Service in ../kubernetes/deployment.yaml.
apiVersion: security.istio.io/v1
kind: RequestAuthentication
metadata:
  name: tenant-token
  namespace: istio-system
spec:
  selector:
    matchLabels: {istio: ingressgateway}
  jwtRules:
    - issuer: https://auth.example.com
      jwksUri: https://auth.example.com/.well-known/jwks.json
      forwardOriginalToken: true
---
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: tidegate
  namespace: istio-system
spec:
  workloadSelector:
    labels: {istio: ingressgateway}
  configPatches:
    # Just before the router, and so after Istio's JWT filter.
    - applyTo: HTTP_FILTER
      match:
        context: GATEWAY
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
            domain: api
            timeout: 0.02s
            failure_mode_deny: false
            enable_x_ratelimit_headers: DRAFT_VERSION_03
            # The content type of tidegate's refusal body. Envoy sets it on refusals alone.
            response_headers_to_add:
              - header: {key: content-type, value: application/problem+json}
                append_action: OVERWRITE_IF_EXISTS_OR_ADD
            rate_limit_service:
              transport_api_version: V3
              grpc_service:
                envoy_grpc:
                  cluster_name: outbound|8081||tidegate.tidegate.svc.cluster.local
                  authority: tidegate.tidegate.svc.cluster.local

    # Every request sends its tenant, and one whose path fits a template sends that too. tidegate charges the
    # tenant's bucket once. The patterns end in \C*, any bytes, since .* fails on a path that is not UTF-8.
    - applyTo: VIRTUAL_HOST
      match:
        context: GATEWAY
      patch:
        operation: MERGE
        value:
          # Envoy ignores hits_addend in a virtual host's own rate_limits, and honours it here.
          typed_per_filter_config:
            envoy.filters.http.ratelimit:
              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
              rate_limits:
                - actions:
                    - &tenant
                      metadata:
                        descriptor_key: tenant
                        metadata_key: {key: envoy.filters.http.jwt_authn, path: [{key: payload}, {key: tenant}]}
                        default_value: anonymous
                - actions:
                    - *tenant
                    - header_value_match:
                        descriptor_key: route
                        descriptor_value: /login
                        headers: [{name: ":path", string_match: {safe_regex: {regex: '(?i)/+login([/;?]\C*)?'}}}]
                - actions:
                    - *tenant
                    - header_value_match:
                        descriptor_key: route
                        descriptor_value: /export
                        headers: [{name: ":path", string_match: {safe_regex: {regex: '(?i)/+export([/;?]\C*)?'}}}]
                - actions:
                    - *tenant
                    - header_value_match:
                        descriptor_key: route
                        descriptor_value: /orders/:id
                        headers: [{name: ":path", string_match: {safe_regex: {regex: '(?i)/+orders/\C*'}}}]
