tests:
  - name: the fourth request in an hour is refused
    steps:
      - {send: "tenant=acme", times: 4, allowed: 3, refused_by: requests, retry_after: 20min}
