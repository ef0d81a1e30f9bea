domain: api
descriptors:
  - key: tenant
    limits:
      # Each request counts once here. Freeing its slot gives nothing back.
      - {name: requests, rate: 1000/hour}
      # A slot that is never freed expires after the timeout.
      - {name: in-flight, concurrent: 3, timeout: 60s}
