tests:
  - name: the last request may overspend, and its debt is paid off first
    steps:
      - {send: "tenant=acme", allowed: 1}
      - {send: "tenant=acme,report=usage", hits: 150000}
      - {send: "tenant=acme", allowed: 0, refused_by: tokens}
      - {wait: 12h}
      - {send: "tenant=acme", allowed: 0}
      - {wait: 1s}
      - {send: "tenant=acme", allowed: 1}

  - name: a usage report is not a request
    steps:
      - {send: "tenant=acme,report=usage", hits: 5000}
      - {send: "tenant=acme", times: 1001, allowed: 1000, refused_by: requests}
