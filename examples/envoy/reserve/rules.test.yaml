tests:
  - name: a request passes only if its whole estimate fits
    steps:
      - {send: "tenant=acme", hits: 4000, times: 26, allowed: 25, refused_by: tokens}
      - {send: "tenant=acme", hits: 3000, refund: true}
      - {send: "tenant=acme", hits: 4000, allowed: 0}
      - {send: "tenant=acme", hits: 1500, refund: true}
      - {send: "tenant=acme", hits: 4000, allowed: 1, remaining: 500}
