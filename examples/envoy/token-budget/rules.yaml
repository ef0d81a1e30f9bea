domain: api
descriptors:
  - key: tenant
    limits:
      # Each request counts once here, whatever its usage.
      - {name: requests, rate: 1000/hour}
      # The last request may overspend. The debt is paid off before the next one passes.
      - {name: tokens, rate: 100000/day, charge: after}
