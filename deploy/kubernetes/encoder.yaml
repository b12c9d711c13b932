apiVersion: apps/v1
kind: Deployment
metadata:
  name: tessera-encoder
spec:
  # The autoscaler sets the replicas.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: tessera, app.kubernetes.io/component: encoder}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tessera, app.kubernetes.io/component: encoder}
    spec:
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: encoder
          image: tessera
          command: [tessera-encoder]
          args:
            - --device=cuda
            - --router=tcp://tessera-routers:7000
            - --admin-host=0.0.0.0
            - --admin-port=9000
            - --drain-timeout=120
          envFrom:
            - configMapRef: {name: tessera}
          env:
            - name: TESSERA_JOIN_SECRET
              valueFrom:
                secretKeyRef: {name: tessera, key: join-secret}
            - name: TESSERA_MEMBER_ID
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: admin, containerPort: 9000}
          livenessProbe:
            httpGet: {path: /live, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {nvidia.com/gpu: 1}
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
  name: tessera-encoder
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tessera, app.kubernetes.io/component: encoder}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tessera-encoder
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: tessera-encoder}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    # Tiles that wait, summed over routers by ../monitoring/prometheus-adapter.yml.
    - type: External
      external:
        metric: {name: tessera_tile_queue_depth}
        target: {type: AverageValue, averageValue: "32"}
  behavior:
    scaleUp:
      policies: [{type: Pods, value: 2, periodSeconds: 120}]
    # A pool of just the right size has an empty queue too, so it shrinks one pod at a time.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 600}]
