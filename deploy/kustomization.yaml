# RabbitMQ, Redis, the Prometheus Operator, KEDA and two secrets must exist already; see docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: fanfold
resources: [kubernetes/orchestrator.yaml, kubernetes/worker.yaml, kubernetes/scaler.yaml, kubernetes/monitor.yaml]
configMapGenerator:
  - name: fanfold
    files: [config/fanfold.toml, config/hello.yaml]
images:
  - {name: fanfold, newName: fanfold, newTag: 0.1.0}
