# tidegate in each Envoy's own pod, which saves a network hop. The pods share their buckets through Redis.
# Set the image and REDIS_URL, and give Envoy its configuration:
#
#   kubectl create configmap gateway-envoy --from-file=examples/envoy/envoy.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: tidegate-rules
data:
  api.yaml: |
    domain: api
    version: 1
    descriptors:
      - key: tenant
        limits: [{rate: 1000/s, burst: 2000}]
        descriptors:
          - key: route
            value: /login
            on_failure: deny
            limits: [{rate: 5/15min, algorithm: sliding_log}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 3
  selector:
    matchLabels: {app: gateway}
  template:
    metadata:
      labels: {app: gateway}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      automountServiceAccountToken: false
      # Envoy's configuration looks for this name.
      hostAliases:
        - {ip: 127.0.0.1, hostnames: [tidegate]}
      initContainers:
        # A sidecar container (Kubernetes 1.29 or later): it starts before Envoy and stops after it.
        - name: tidegate
          restartPolicy: Always
          image: registry.example.com/tidegate:0.1.0
          env:
            - {name: RULES, value: /etc/tidegate/config}
            - {name: REDIS_URL, value: "redis:6379"}
            - name: REDIS_AUTH
              valueFrom:
                secretKeyRef: {name: tidegate-redis, key: auth, optional: true}
            - {name: GRPC_HOST, value: 127.0.0.1}
            - {name: THREADS, value: "1"}
            # Its only caller is gone by then.
            - {name: SHUTDOWN_DELAY, value: 0s}
            - {name: LOG_FORMAT, value: json}
          ports:
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthcheck, port: 8080}
            periodSeconds: 1
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthcheck, port: 8080}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: rules, mountPath: /etc/tidegate/config, readOnly: true}
      containers:
        - name: envoy
          image: envoyproxy/envoy:v1.40-latest
          ports:
            - {name: http, containerPort: 10000}
          readinessProbe:
            tcpSocket: {port: http}
          volumeMounts:
            - {name: envoy, mountPath: /etc/envoy, readOnly: true}
      volumes:
        - name: rules
          configMap: {name: tidegate-rules}
        - name: envoy
          configMap: {name: gateway-envoy}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: gateway}
