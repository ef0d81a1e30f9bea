# Tests of the rules in each manifest's ConfigMap. They have a folder of their own, which `kubectl apply -f` leaves alone.
#   tidegate test examples/kubernetes/tests --rules examples/kubernetes/deployment.yaml
tests:
  - name: a tenant has a burst of 2,000, and then 1,000 a second
    steps:
      - {send: "tenant=acme,route=other", times: 2500, allowed: 2000}
      - {wait: 1s}
      - {send: "tenant=acme,route=other", times: 2500, allowed: 1000}

  - name: five logins in a quarter of an hour
    steps:
      - {send: "tenant=acme,route=/login", times: 7, allowed: 5, retry_after: 15min}
