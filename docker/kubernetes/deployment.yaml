apiVersion: apps/v1
kind: Deployment
metadata:
  name: demur
spec:
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: demur}
  template:
    metadata:
      labels: {app.kubernetes.io/name: demur}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      # 10 s of draining, and 25 s for requests under way.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      # The Service would otherwise set DEMUR_PORT to a URL.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: demur}
      containers:
        - name: demur
          image: demur
          env:
            - {name: DEMUR_DRAIN_SECONDS, value: "10"}
            - name: DEMUR_API_KEYS
              valueFrom:
                secretKeyRef: {name: demur, key: api-keys, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          # The number of workers follows the limits.
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
          # Slower than the supervisor, which replaces a hung worker itself.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 15
            timeoutSeconds: 5
            failureThreshold: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
