apiVersion: apps/v1
kind: Deployment
metadata: {name: fanfold-worker}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: fanfold, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fanfold, app.kubernetes.io/component: worker}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9400"}
    spec:
      # Longer than the default timeout of a call, so that draining finishes what is held.
      terminationGracePeriodSeconds: 660
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      volumes:
        - {name: config, configMap: {name: fanfold}}
      containers:
        - name: worker
          image: fanfold
          args: [worker, --listen, "0.0.0.0:9400"]
          envFrom:
            - secretRef: {name: fanfold}
            - secretRef: {name: fanfold-keys, optional: true}
          ports:
            - {name: http, containerPort: 9400}
          livenessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          resources: {requests: {cpu: 100m, memory: 64Mi}, limits: {memory: 1Gi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: config, mountPath: /etc/fanfold, readOnly: true}
