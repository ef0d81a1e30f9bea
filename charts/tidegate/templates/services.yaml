# For Istio, which finds the replicas behind it by itself.
apiVersion: v1
kind: Service
{{ include "tidegate.metadata" (list . "") }}
spec:
  selector:
    {{- include "tidegate.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 8081, appProtocol: grpc}
    - {name: http, port: 8080, appProtocol: http}
    {{- if .Values.admin.expose }}
    - {name: admin, port: 6070, appProtocol: http}
    {{- end }}
---
# For a plain Envoy with a STRICT_DNS cluster. Through a cluster IP, all its calls would go to one replica.
apiVersion: v1
kind: Service
{{ include "tidegate.metadata" (list . "-replicas" (dict "app.kubernetes.io/component" "headless")) }}
spec:
  clusterIP: None
  selector:
    {{- include "tidegate.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 8081, appProtocol: grpc}
