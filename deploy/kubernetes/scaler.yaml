apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: fanfold-worker}
spec:
  scaleTargetRef: {name: fanfold-worker}
  minReplicaCount: 0
  maxReplicaCount: 50
  pollingInterval: 10
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # A worker has its slots once for each queue, so the busiest queue decides.
        query: max(sum by (queue) (fanfold_slots_wanted))
        # A worker's --slots.
        threshold: "64"
        # With no leader there is no figure, and that must not be taken for zero.
        ignoreNullValues: "false"
