# What differs in a sidecar.
env: {GRPC_HOST: 127.0.0.1}
# Its only caller has stopped by then.
shutdownDelaySeconds: 0
resources:
  requests: {cpu: 500m, memory: 128Mi}
