apiVersion: apps/v1
kind: Deployment
metadata: {name: fanfold-orchestrator}
spec:
  # One leads, and the other stands by. Both serve the API.
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: fanfold, app.kubernetes.io/component: orchestrator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fanfold, app.kubernetes.io/component: orchestrator}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9400"}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: fanfold, app.kubernetes.io/component: orchestrator}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      volumes:
        - {name: config, configMap: {name: fanfold}}
      containers:
        - name: orchestrator
          image: fanfold
          args: [orchestrator, --listen, "0.0.0.0:9400"]
          envFrom:
            - secretRef: {name: fanfold}
          ports:
            - {name: http, containerPort: 9400}
          livenessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          # The API needs only Redis, so an outage of RabbitMQ must not take it out of the Service.
          readinessProbe: {httpGet: {path: /readyz/api, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          resources: {requests: {cpu: 500m, memory: 512Mi}, limits: {memory: 4Gi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: config, mountPath: /etc/fanfold, readOnly: true}
---
apiVersion: v1
kind: Service
metadata: {name: fanfold}
spec:
  selector: {app.kubernetes.io/name: fanfold, app.kubernetes.io/component: orchestrator}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: fanfold-orchestrator}
spec:
  minAvailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: fanfold, app.kubernetes.io/component: orchestrator}
