# kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kubernetes.yaml
configMapGenerator:
  - name: segmenter-config
    files:
      - models.config
      - monitoring.config
      - batching.config
