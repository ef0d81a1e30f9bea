domain: api
descriptors:
  - key: masked_remote_address
    limits: [{name: per-client, rate: 100/min}]
  # An empty list exempts these ranges from the limit above.
  - key: masked_remote_address
    cidr: [192.0.2.0/24, '2001:db8:feed::/48']
    limits: []
