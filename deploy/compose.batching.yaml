# Server-side batching. Read batching.config first, then add: -f deploy/compose.batching.yaml
services:
  segmenter:
    command:
      - --port=8500
      - --rest_api_port=8501
      - --rest_api_timeout_in_ms=600000
      - --allow_version_labels_for_unavailable_models=true
      - --model_config_file=/config/models.config
      - --monitoring_config_file=/config/monitoring.config
      - --enable_batching=true
      - --batching_parameters_file=/config/batching.config
    volumes:
      - ./batching.config:/config/batching.config:ro
