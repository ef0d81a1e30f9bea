# The least that Envoy can do around a check: it answers 200 itself. A failed check is a 500, so it counts as an error.
static_resources:
  listeners:
    - filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: bench
                generate_request_id: false
                route_config:
                  virtual_hosts:
                    - name: all
                      domains: ["*"]
                      rate_limits:
                        - actions:
                            - request_headers: {header_name: x-tenant, descriptor_key: tenant}
                            - request_headers: {header_name: x-route, descriptor_key: route}
                      # The rate limit filter skips a route with a direct_response, so the Lua filter answers instead.
                      routes: [{match: {prefix: /}, route: {cluster: limiter}}]
                http_filters:
                  - name: check
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: bench
                      failure_mode_deny: true
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service: {envoy_grpc: {cluster_name: limiter}}
                  - name: answer
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                      default_source_code:
                        inline_string: 'function envoy_on_request(call) call:respond({[":status"] = "200"}, "") end'
                  - name: router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: limiter
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
