# docs/operations.md says how to make the image and the secret. Then: kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - model.yaml
  - router.yaml
  - encoder.yaml
  - worker.yaml
images:
  - name: tessera
    newName: tessera
    newTag: 0.2.0
