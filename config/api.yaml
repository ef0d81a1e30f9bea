# yaml-language-server: $schema=../schema/rules.schema.json
#
# Rules for descriptors of the form (tenant, route). A saved edit applies within a second.
#   tidegate check config                          finds mistakes
#   tidegate explain tenant=acme route=/export     shows what a request is held to
domain: api
version: 1 # reported with every decision; raise it with each change

descriptors:
  # Every tenant gets its own buckets. A request must fit both its tenant's limits and its route's.
  - key: tenant
    limits:
      - rate: 1000/s
        burst: 2000
    descriptors:
      # Any route with no rule of its own, each counted apart.
      - key: route
        limits:
          - rate: 100/s

      # Exactly five attempts in any 15 minutes, and none while Redis cannot be reached.
      - key: route
        value: /login
        on_failure: deny
        limits:
          - rate: 5/15min
            algorithm: sliding_log

      # Envoy sends the route's template, so all orders share this bucket.
      - key: route
        value: /orders/:id
        limits:
          - rate: 20/s
            burst: 40

      # An export takes five tokens from this bucket and from the tenant's: ten exports a minute.
      - key: route
        value: /export
        cost: 5
        limits:
          - rate: 50/min

      # In shadow: counted and reported, but it refuses nobody, and 100/s stays enforced.
      - key: route
        value: /search
        shadow_mode: true
        limits:
          - rate: 10/min

  # Callers with no identity share this bucket. It replaces the tenant limit above; the route rules still apply.
  - key: tenant
    value: anonymous
    limits:
      - rate: 60/min
        burst: 20
