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
        # The leader knows how many slots a worker has for each queue, and so counts in workers.
        query: sum(fanfold_workers_wanted{namespace="fanfold"})
        threshold: "1"
        # With no leader there is no figure, and that must not be taken for zero.
        ignoreNullValues: "false"
