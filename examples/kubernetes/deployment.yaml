# tidegate as a service of its own. Set the image and REDIS_URL, then apply this file.
apiVersion: v1
kind: Namespace
metadata:
  name: tidegate
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tidegate-rules
  namespace: tidegate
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
  name: tidegate
  namespace: tidegate
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: tidegate}
  template:
    metadata:
      labels: {app: tidegate}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: tidegate}
      containers:
        - name: tidegate
          image: registry.example.com/tidegate:0.1.0
          env:
            - {name: RULES, value: /etc/tidegate/config}
            - {name: REDIS_URL, value: "redis:6379"}
            - name: REDIS_AUTH
              valueFrom:
                secretKeyRef: {name: tidegate-redis, key: auth, optional: true}
            # As many as the CPU request. There is no CPU limit, since a throttled replica misses Envoy's timeout.
            - {name: THREADS, value: "2"}
            - {name: LOG_FORMAT, value: json}
          ports:
            - {name: grpc, containerPort: 8081}
            - {name: http, containerPort: 8080}
          # Both pass while Redis is down, because tidegate goes on answering.
          readinessProbe:
            httpGet: {path: /healthcheck, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthcheck, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            # The whole folder: a subPath mount never sees an edit.
            - {name: rules, mountPath: /etc/tidegate/config, readOnly: true}
      volumes:
        - name: rules
          configMap: {name: tidegate-rules}
---
# For Istio, which finds the replicas behind it by itself.
apiVersion: v1
kind: Service
metadata:
  name: tidegate
  namespace: tidegate
spec:
  selector: {app: tidegate}
  ports:
    - {name: grpc, port: 8081, appProtocol: grpc}
    - {name: http, port: 8080, appProtocol: http}
---
# For a plain Envoy with a STRICT_DNS cluster. Through a cluster IP, all its calls would go to one replica.
apiVersion: v1
kind: Service
metadata:
  name: tidegate-replicas
  namespace: tidegate
spec:
  clusterIP: None
  selector: {app: tidegate}
  ports:
    - {name: grpc, port: 8081, appProtocol: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tidegate
  namespace: tidegate
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: tidegate}
