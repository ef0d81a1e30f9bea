domain: api
descriptors:
  - key: tenant
    limits: [{name: requests, rate: 3/hour}]
