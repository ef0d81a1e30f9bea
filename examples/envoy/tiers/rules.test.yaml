tests:
  - name: each plan has its own pace
    steps:
      - {send: "plan=free,tenant=acme", times: 600, allowed: 10, refused_by: pace}
      - {send: "plan=pro,tenant=globex", times: 600, allowed: 500, refused_by: pace}

  - name: the free quota returns when the month ends
    start: 2027-01-31T23:00:00Z
    steps:
      - {send: "plan=free,tenant=acme", times: 1001, every: 1s, allowed: 1000, refused_by: monthly, retry_after: 2600s}
      - {wait: 2600s}
      - {send: "plan=free,tenant=acme", allowed: 1}

  - name: a tenant that changes plan keeps what it has used
    steps:
      - {send: "plan=pro,tenant=acme", times: 1000, every: 1s, allowed: 1000}
      - {send: "plan=free,tenant=acme", allowed: 0, refused_by: monthly}
