# Envoy in front of an application, limited by the rules in config/. docker-compose.yml runs this file.
# Each request is one descriptor: tenant=<x-tenant-id>, route=<the route's template>.
admin:
  address:
    socket_address: {address: 127.0.0.1, port_value: 9901}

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
                # Other spellings of a path, such as //login and /a/../login, get its limit too.
                normalize_path: true
                merge_slashes: true
                path_with_escaped_slashes_action: UNESCAPE_AND_REDIRECT

                route_config:
                  ignore_path_parameters_in_path_matching: true
                  virtual_hosts:
                    - name: api
                      domains: ["*"]
                      # Envoy ignores hits_addend in a virtual host's own rate_limits, and honours it here.
                      typed_per_filter_config:
                        tidegate_fail_open: &descriptors
                          "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                          rate_limits:
                            - actions:
                                - request_headers: {header_name: x-tenant-id, descriptor_key: tenant}
                                - metadata:
                                    descriptor_key: route
                                    source: ROUTE_ENTRY
                                    metadata_key: {key: tidegate, path: [{key: route}]}
                                    default_value: other
                      routes:
                        - match: {path_separated_prefix: /login, case_sensitive: false}
                          metadata: {filter_metadata: {tidegate: {route: /login}}}
                          route: {cluster: backend}
                          # This route gives its descriptors to the filter that fails closed, and none to the other.
                          typed_per_filter_config:
                            tidegate_fail_closed: *descriptors
                            tidegate_fail_open:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                        - match: {path_separated_prefix: /export, case_sensitive: false}
                          metadata: {filter_metadata: {tidegate: {route: /export}}}
                          route: {cluster: backend}
                        - match: {prefix: /orders/, case_sensitive: false}
                          metadata: {filter_metadata: {tidegate: {route: "/orders/:id"}}}
                          route: {cluster: backend}
                        - match: {prefix: /}
                          metadata: {filter_metadata: {tidegate: {route: other}}}
                          route: {cluster: backend}

                http_filters:
                  # Authentication goes here, and must overwrite or remove x-tenant-id: a client that can choose
                  # the header can choose its bucket.

                  # Envoy drops a descriptor whose header is missing, which would leave the request unlimited.
                  - name: anonymous_tenant
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                      mutations:
                        request_mutations:
                          - append:
                              header: {key: x-tenant-id, value: anonymous}
                              append_action: ADD_IF_ABSENT

                  - name: tidegate_fail_open
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: api
                      timeout: 0.02s
                      failure_mode_deny: false
                      enable_x_ratelimit_headers: DRAFT_VERSION_03
                      # The content type of tidegate's refusal body. Envoy sets it on refusals alone.
                      response_headers_to_add: &problem_json
                        - header: {key: content-type, value: application/problem+json}
                          append_action: OVERWRITE_IF_EXISTS_OR_ADD
                      rate_limit_service: &tidegate
                        transport_api_version: V3
                        grpc_service:
                          envoy_grpc: {cluster_name: tidegate}
                          # Only calls that no replica has read are sent again, so none is charged twice.
                          retry_policy:
                            retry_on: connect-failure,refused-stream
                            num_retries: 2
                            # Envoy also takes max_interval as each try's timeout, so keep it above the filter's.
                            retry_back_off: {base_interval: 0.001s, max_interval: 60s}
                            retry_host_predicate:
                              - name: envoy.retry_host_predicates.previous_hosts
                                typed_config:
                                  "@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate

                  - name: tidegate_fail_closed
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: api
                      timeout: 0.02s
                      failure_mode_deny: true
                      status_on_error: {code: ServiceUnavailable}
                      enable_x_ratelimit_headers: DRAFT_VERSION_03
                      response_headers_to_add: *problem_json
                      rate_limit_service: *tidegate

                  # What this Envoy lets through when tidegate is unreachable. It always applies, so set it above
                  # your peak. It comes last so that requests which tidegate refuses do not use it up.
                  - name: emergency_cap
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit
                      stat_prefix: emergency_cap
                      token_bucket: {max_tokens: 20000, tokens_per_fill: 20000, fill_interval: 1s}
                      filter_enabled: {default_value: {numerator: 100}, runtime_key: emergency_cap.enabled}
                      filter_enforced: {default_value: {numerator: 100}, runtime_key: emergency_cap.enforced}

                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

                access_log:
                  - name: envoy.access_loggers.stdout
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog
                      log_format:
                        json_format:
                          # `tidegate replay` needs the time and the value of each descriptor entry.
                          start_time: "%START_TIME(%Y-%m-%dT%H:%M:%S.%6fZ)%"
                          x_tenant: "%REQ(x-tenant-id)%"
                          route: "%METADATA(ROUTE:tidegate:route)%"
                          status: "%RESPONSE_CODE%"
                          # The rules' version, and the rule that refused, or would have but for shadow mode.
                          tidegate: "%DYNAMIC_METADATA(envoy.filters.http.ratelimit)%"

  clusters:
    - name: tidegate
      # One endpoint for each address of the name: in Kubernetes, use a headless Service.
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      connect_timeout: 0.25s
      load_assignment:
        cluster_name: tidegate
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: tidegate, port_value: 8081}}}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      health_checks:
        - grpc_health_check: {service_name: ratelimit}
          timeout: 1s
          interval: 1s
          no_traffic_interval: 1s
          unhealthy_threshold: 1
          healthy_threshold: 1
      # By default Envoy holds a health change back for a second, and may send only to a replica that has just left.
      common_lb_config: {update_merge_window: 0s}
      # A call past one of these fails without being sent, and the defaults are 1,024 and 3.
      circuit_breakers:
        thresholds: [{max_requests: 16384, max_pending_requests: 16384, max_retries: 1024}]

    - name: backend
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      load_assignment:
        cluster_name: backend
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: backend, port_value: 8080}}}
