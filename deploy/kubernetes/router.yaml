apiVersion: apps/v1
kind: Deployment
metadata:
  name: tessera-router
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: tessera, app.kubernetes.io/component: router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tessera, app.kubernetes.io/component: router}
    spec:
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: tessera, app.kubernetes.io/component: router}
      containers:
        - name: router
          image: tessera
          command: [tessera-router]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --router=tcp://0.0.0.0:7000
            - --preprocess-threads=4
            # Requests still arrive until every node has heard that the pod is going.
            - --shutdown-delay=10
            - --shutdown-timeout=120
          envFrom:
            - configMapRef: {name: tessera}
          env:
            - name: TESSERA_JOIN_SECRET
              valueFrom:
                secretKeyRef: {name: tessera, key: join-secret}
            - name: TESSERA_API_KEY
              valueFrom:
                secretKeyRef: {name: tessera, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
            - {name: join, containerPort: 7000}
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            # Above the sum of the router's memory budgets, which is 5 GiB by default.
            requests: {cpu: "4", memory: 6Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /var/lib/tessera, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: tessera-models, readOnly: true}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tessera-router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tessera, app.kubernetes.io/component: router}
---
# For clients: the routers that can answer.
apiVersion: v1
kind: Service
metadata:
  name: tessera
spec:
  selector: {app.kubernetes.io/name: tessera, app.kubernetes.io/component: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# For members: an address for every router. One is ready only after members have joined it, so it
# has to be listed before that.
apiVersion: v1
kind: Service
metadata:
  name: tessera-routers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: tessera, app.kubernetes.io/component: router}
  ports:
    - {name: join, port: 7000, targetPort: join}
