# Limits each IPv4 address and each IPv6 /64, with rules.yaml beside this file.
# ../envoy.yaml has what production needs besides: health checks, retries and an emergency cap.
static_resources:
  listeners:
    - name: ingress
      address:
        # To take IPv6 connections directly, use `address: "::", ipv4_compat: true`.
        socket_address: {address: 0.0.0.0, port_value: 10000}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: ingress
                use_remote_address: true
                # The number of load balancers in front of Envoy that append to x-forwarded-for.
                xff_num_trusted_hops: 0
                route_config:
                  virtual_hosts:
                    - name: api
                      domains: ["*"]
                      typed_per_filter_config:
                        envoy.filters.http.ratelimit:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                          rate_limits:
                            - actions:
                                - masked_remote_address: {v4_prefix_mask_len: 32, v6_prefix_mask_len: 64}
                      routes:
                        - match: {prefix: /}
                          route: {cluster: backend}
                http_filters:
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: api
                      enable_x_ratelimit_headers: DRAFT_VERSION_03
                      # The content type of tidegate's refusal body. Envoy sets it on refusals alone.
                      response_headers_to_add:
                        - header: {key: content-type, value: application/problem+json}
                          append_action: OVERWRITE_IF_EXISTS_OR_ADD
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service: {envoy_grpc: {cluster_name: tidegate}}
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
