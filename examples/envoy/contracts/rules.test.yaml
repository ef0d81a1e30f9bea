tests:
  - name: a tenant without a contract gets its plan's limits
    start: 2027-01-15T00:00:00Z
    steps:
      - {send: "plan=free,tenant=globex", times: 1001, every: 100ms, allowed: 1000, refused_by: monthly}
      - {send: "plan=pro,tenant=globex", allowed: 1}
