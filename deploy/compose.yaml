# EXPORT=$PWD/serving/leaves docker compose -f deploy/compose.yaml up
name: keras-ese
services:
  segmenter:
    image: tensorflow/serving:2.21.0
    platform: linux/amd64  # The only platform of this image.
    # The image's own entrypoint is a shell, which does not forward SIGTERM. Process 1 ignores it.
    entrypoint: [tensorflow_model_server]
    init: true
    command:
      - --port=8500
      - --rest_api_port=8501
      - --rest_api_timeout_in_ms=600000
      - --allow_version_labels_for_unavailable_models=true
      - --model_config_file=/config/models.config
      - --monitoring_config_file=/config/monitoring.config
    # TF Serving has no authentication, and its gRPC port can also change its configuration.
    ports:
      - 127.0.0.1:8500:8500
      - 127.0.0.1:8501:8501
    volumes:
      - type: bind
        source: ${EXPORT:?Set EXPORT to the absolute path of the folder that holds the versions}
        target: /models/segmenter
        read_only: true
      - ./models.config:/config/models.config:ro
      - ./monitoring.config:/config/monitoring.config:ro
    restart: unless-stopped
