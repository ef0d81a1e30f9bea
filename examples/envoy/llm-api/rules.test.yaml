tests:
  - name: each model has its own budget, and a new plan keeps the usage
    steps:
      - {send: "plan=free,tenant=acme,model=large,report=usage", hits: 12000}
      - {send: "plan=free,tenant=acme,model=large,slot=a", allowed: 0, refused_by: tokens}
      - {send: "plan=free,tenant=acme,model=small,slot=b", allowed: 1}
      - {send: "plan=pro,tenant=acme,model=large,report=usage", hits: 8000, remaining: 980000}

  - name: models with no rule of their own share one budget
    steps:
      - {send: "plan=free,tenant=acme,model=new,report=usage", hits: 1000}
      - {send: "plan=free,tenant=acme,model=newer,slot=a", allowed: 0, refused_by: tokens}

  - name: the free plan has two requests in flight, over all models
    steps:
      - {send: "plan=free,tenant=acme,model=small,slot=a", allowed: 1}
      - {send: "plan=free,tenant=acme,model=large,slot=b", allowed: 1}
      - {send: "plan=free,tenant=acme,model=small,slot=c", allowed: 0, refused_by: in-flight}
      - {send: "plan=free,tenant=acme,model=large,slot=b", refund: true}
      - {send: "plan=free,tenant=acme,model=small,slot=c", allowed: 1}
