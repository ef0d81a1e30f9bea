# Tests of api.yaml, which the service does not read as rules. Run them with: tidegate test config
domain: api
tests:
  - name: five logins in a quarter of an hour
    steps:
      - {send: "tenant=acme,route=/login", times: 7, allowed: 5, retry_after: 15min}
      - {send: "tenant=globex,route=/login", allowed: 1}
      - {wait: 14min}
      - {send: "tenant=acme,route=/login", allowed: 0, retry_after: 1min}
      - {wait: 1min}
      - {send: "tenant=acme,route=/login", allowed: 1, remaining: 4}

  - name: each route without a rule has 100 a second of its own
    steps:
      - {send: "tenant=acme,route=/a", times: 150, allowed: 100, refused_by: "tenant:route:tb/1s"}
      - {send: "tenant=acme,route=/b", times: 1000, every: 10ms, allowed: 1000}

  - name: orders may come in a burst of 40
    steps:
      - {send: "tenant=acme,route=/orders/:id", times: 50, allowed: 40, retry_after: 50ms}

  - name: ten exports a minute, at five of the tenant's tokens each
    steps:
      - {send: "tenant=acme,route=/export", times: 12, allowed: 10, retry_after: 6s}
      - {send: "tenant=acme", hits: 0, remaining: 1950}

  - name: the limit on searches refuses nobody yet
    steps:
      - {send: "tenant=acme,route=/search", times: 15, allowed: 15, shadow_refused: 5}

  - name: anonymous callers share a small bucket
    steps:
      - {send: "tenant=anonymous,route=/a", times: 15, allowed: 15}
      - {send: "tenant=anonymous,route=/b", times: 15, allowed: 5, refused_by: "tenant=anonymous:tb/1min"}
