domain: api
descriptors:
  - key: plan # free, and any plan not named below
    keyed: false
    descriptors:
      - key: tenant
        limits:
          - {name: pace, rate: 10/s}
          - {name: monthly, rate: 1000/month, algorithm: fixed_window}
  - key: plan
    value: pro
    keyed: false
    descriptors:
      - key: tenant
        limits:
          - {name: pace, rate: 500/s}
          - {name: monthly, rate: 1000000/month, algorithm: fixed_window}
