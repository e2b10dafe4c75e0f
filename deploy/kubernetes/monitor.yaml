# The Prometheus Operator ignores the pods' annotations. It needs this, with whatever labels its `podMonitorSelector` asks for.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: fanfold}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: fanfold}
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: 15s}
