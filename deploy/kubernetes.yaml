# Requires a PersistentVolumeClaim named segmenter-export, with the numbered versions at its root.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: segmenter
spec:
  replicas: 1
  selector:
    matchLabels: {app: segmenter}
  template:
    metadata:
      labels: {app: segmenter}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8501"
        prometheus.io/path: /monitoring/prometheus/metrics
    spec:
      automountServiceAccountToken: false
      nodeSelector: {kubernetes.io/arch: amd64}  # The only platform of the image.
      # This keeps the server from being process 1, which ignores SIGTERM.
      shareProcessNamespace: true
      containers:
        - name: serving
          image: tensorflow/serving:2.21.0
          command: [tensorflow_model_server]
          args:
            - --port=8500
            - --rest_api_port=8501
            - --rest_api_timeout_in_ms=600000
            - --allow_version_labels_for_unavailable_models=true
            - --model_config_file=/config/models.config
            - --monitoring_config_file=/config/monitoring.config
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: rest, containerPort: 8501}
          # The ports open only after a version has been loaded and warmed up.
          readinessProbe:
            httpGet: {path: /v1/models/segmenter/metadata, port: rest}
            timeoutSeconds: 5
          # SIGTERM ends the server at once, so wait until the Service has stopped routing to it.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 8Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: export, mountPath: /models/segmenter, readOnly: true}
            - {name: config, mountPath: /config, readOnly: true}
      volumes:
        - name: export
          persistentVolumeClaim: {claimName: segmenter-export, readOnly: true}
        - name: config
          configMap: {name: segmenter-config}
---
# Reachable only inside the cluster. From outside, run:
# kubectl port-forward service/segmenter 8500 8501
apiVersion: v1
kind: Service
metadata:
  name: segmenter
spec:
  type: ClusterIP
  selector: {app: segmenter}
  ports:
    - {name: grpc, port: 8500, targetPort: grpc}
    - {name: rest, port: 8501, targetPort: rest}
