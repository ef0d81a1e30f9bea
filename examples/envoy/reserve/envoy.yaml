# Reserves an estimate of LLM tokens and refunds the unused part, with rules.yaml beside this file.
# ../envoy.yaml has what production needs besides: health checks, retries and an emergency cap.
static_resources:
  listeners:
    - name: ingress
      address:
        socket_address: {address: 0.0.0.0, port_value: 10000}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: ingress
                route_config:
                  virtual_hosts:
                    - name: api
                      domains: ["*"]
                      typed_per_filter_config:
                        envoy.filters.http.ratelimit:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                          rate_limits:
                            # Reserves the most that one request can use.
                            - actions: &tenant
                                - request_headers: {header_name: x-tenant-id, descriptor_key: tenant}
                              hits_addend: {number: 4000}
                            # Refunds what the backend says it left. A refusal has no such header, so it refunds nothing.
                            - actions: *tenant
                              apply_on_stream_done: true
                              hits_addend: {format: "%DYNAMIC_METADATA(usage:unused)%", is_negative_hits: true}
                      routes:
                        - match: {prefix: /}
                          route: {cluster: backend, timeout: 120s}
                http_filters:
                  # Authentication goes here, and must overwrite or remove x-tenant-id.
                  - name: descriptor_headers
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                      mutations:
                        request_mutations:
                          - append:
                              header: {key: x-tenant-id, value: anonymous}
                              append_action: ADD_IF_ABSENT
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: api
                      # A request that passed with no reservation would still send its refund.
                      failure_mode_deny: true
                      enable_x_ratelimit_headers: DRAFT_VERSION_03
                      # The content type of tidegate's refusal body. Envoy sets it on refusals alone.
                      response_headers_to_add:
                        - header: {key: content-type, value: application/problem+json}
                          append_action: OVERWRITE_IF_EXISTS_OR_ADD
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service: {envoy_grpc: {cluster_name: tidegate}}
                  # Before Envoy 1.40, hits_addend cannot read a response header, so it is copied to metadata.
                  - name: envoy.filters.http.header_to_metadata
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_to_metadata.v3.Config
                      response_rules:
                        - header: x-unused-tokens
                          on_header_present: {metadata_namespace: usage, key: unused, type: NUMBER}
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: tidegate
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      load_assignment:
        cluster_name: tidegate
        endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: tidegate, port_value: 8081}}}}]}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
    - name: backend
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      load_assignment:
        cluster_name: backend
        endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: backend, port_value: 8080}}}}]}]
