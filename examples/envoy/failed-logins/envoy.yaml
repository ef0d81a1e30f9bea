# Limits failed logins by address and by account, with rules.yaml beside this file.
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
                use_remote_address: true
                # The number of load balancers in front of Envoy that append to x-forwarded-for.
                xff_num_trusted_hops: 0
                # Other spellings of the path, such as //login and /a/../login, are limited too.
                normalize_path: true
                merge_slashes: true
                path_with_escaped_slashes_action: UNESCAPE_AND_REDIRECT
                route_config:
                  ignore_path_parameters_in_path_matching: true
                  virtual_hosts:
                    - name: api
                      domains: ["*"]
                      routes:
                        - match:
                            path_separated_prefix: /login
                            case_sensitive: false
                            headers: [{name: ":method", string_match: {exact: POST}}]
                          route: {cluster: backend}
                          typed_per_filter_config:
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits:
                                # Every attempt takes a token before it runs, so parallel guesses cannot outrun the count.
                                - actions: &address
                                    - masked_remote_address: {v4_prefix_mask_len: 32, v6_prefix_mask_len: 64}
                                - actions: &account
                                    - metadata:
                                        descriptor_key: account
                                        metadata_key: {key: body, path: [{key: username}]}
                                        default_value: unknown
                                # A successful one gives its token back.
                                - actions: *address
                                  apply_on_stream_done: true
                                  hits_addend: &if_successful
                                    format: "%CEL(response.code >= 200 && response.code < 300 ? 1 : 0)%"
                                    is_negative_hits: true
                                - actions: *account
                                  apply_on_stream_done: true
                                  hits_addend: *if_successful
                            envoy.filters.http.json_to_metadata:
                              "@type": type.googleapis.com/envoy.config.route.v3.FilterConfig
                              config: {}
                        - match: {prefix: /}
                          route: {cluster: backend}
                http_filters:
                  # It holds a request until the whole body has arrived, so only the login route turns it on.
                  - name: envoy.filters.http.json_to_metadata
                    disabled: true
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.json_to_metadata.v3.JsonToMetadata
                      request_rules:
                        rules:
                          - selectors: [{key: username}]
                            on_present: {metadata_namespace: body, key: username, type: STRING}
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: api
                      # Without tidegate, no login is tried.
                      failure_mode_deny: true
                      status_on_error: {code: ServiceUnavailable}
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
