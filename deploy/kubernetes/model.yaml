# What every program shares: the model's name, and a volume that a job pulls it into once.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tessera
data:
  TESSERA_MODEL: HuggingFaceTB/SmolVLM-256M-Instruct
  # Name a commit, so that every pod loads the same weights whenever it starts.
  TESSERA_REVISION: main
  HF_HOME: /var/lib/tessera
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tessera-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tessera-pull
spec:
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: pull
          image: tessera
          command: [tessera, pull]
          envFrom:
            - configMapRef: {name: tessera}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tessera, key: hf-token, optional: true}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /var/lib/tessera}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: tessera-models}
