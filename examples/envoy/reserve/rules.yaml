domain: api
descriptors:
  - key: tenant
    limits:
      # Never overspent: a request passes only if its whole estimate fits.
      - {name: tokens, rate: 100000/day}
