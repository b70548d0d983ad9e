# Run deploy/make-secrets first. The model and its settings are in deploy/treadle.toml.
name: treadle

x-confined: &confined
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: { driver: local }  # which rotates

services:
  treadle:
    <<: *confined
    image: treadle-cpu
    pull_policy: build
    build: { context: ../.., dockerfile: deploy/docker/Dockerfile, target: cpu }
    command: [serve, --config=/etc/treadle.toml, --api-key-file=/run/keys/keys.toml, --drain-timeout=30]
    stop_grace_period: 45s
    shm_size: 128m
    ulimits:
      nofile: { soft: 65536, hard: 65536 }
    environment: [HF_TOKEN]
    ports: ["${API_ADDRESS:-127.0.0.1}:${API_PORT:-8080}:8080"]
    volumes:
      - cache:/cache
      - ${MODELS:-./models}:/models:ro
      - ../treadle.toml:/etc/treadle.toml:ro
      # A folder, because a mounted file would stay as it was when an editor replaced it.
      - { type: bind, source: ../secrets/keys, target: /run/keys, read_only: true, bind: { create_host_path: false } }

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    expose: ["9090"]  # to Grafana only: it has no login, and holds what only an admin key may read
    secrets: [metrics-key]
    volumes:
      - prometheus:/prometheus
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.1
    ports: ["127.0.0.1:3000:3000"]
    secrets: [grafana-password]
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana-password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/treadle.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - grafana:/var/lib/grafana
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/treadle.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/treadle.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/treadle.json:ro

secrets:
  metrics-key: { file: ../secrets/metrics-key }
  grafana-password: { file: ../secrets/grafana-password }

volumes:
  cache:
  prometheus:
  grafana:
