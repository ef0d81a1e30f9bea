tests:
  - name: each prefix has a bucket of its own
    steps:
      - {send: "masked_remote_address=2001:db8:1:2::/64", times: 101, allowed: 100, refused_by: per-client}
      - {send: "masked_remote_address=2001:db8:1:3::/64", allowed: 1}
      - {send: "masked_remote_address=198.51.100.7/32", times: 101, allowed: 100}

  - name: only a prefix that lies wholly inside an exempt range is exempt
    steps:
      - {send: "masked_remote_address=2001:db8:feed:7::/64", times: 200, allowed: 200}
      - {send: "masked_remote_address=192.0.2.9/32", times: 200, allowed: 200}
      - {send: "masked_remote_address=192.0.2.0/23", times: 200, allowed: 100}
