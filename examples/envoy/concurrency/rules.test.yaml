tests:
  - name: a fourth request waits for a slot
    steps:
      - {send: "tenant=acme,slot=a", allowed: 1}
      - {send: "tenant=acme,slot=b", allowed: 1}
      - {send: "tenant=acme,slot=c", allowed: 1}
      - {send: "tenant=acme,slot=d", allowed: 0, refused_by: in-flight}
      - {send: "tenant=acme,slot=b", refund: true}
      - {send: "tenant=acme,slot=d", allowed: 1, remaining: 0}

  - name: a slot that is never freed expires
    steps:
      - {send: "tenant=acme", times: 4, allowed: 3}
      - {wait: 60s}
      - {send: "tenant=acme", times: 4, allowed: 3}
