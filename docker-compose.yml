# This serves the built-in digits. For a folder of bundles: MODELS=./models docker compose up
# To require API keys, set DEMUR_API_KEYS or DEMUR_API_KEYS_FILE in the same way.
name: demur

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# A bare name passes a variable on only if it is set. The file's path becomes that of its mount.
x-api-keys: &api-keys DEMUR_API_KEYS
x-api-keys-file: &api-keys-file DEMUR_API_KEYS_FILE${DEMUR_API_KEYS_FILE+=/run/secrets/api-keys}

services:
  demur:
    <<: *confined
    build: .
    image: demur
    read_only: true
    tmpfs: [/tmp]
    stop_grace_period: 30s
    environment:
      - DEMUR_PATH=/models
      - *api-keys
      - *api-keys-file
    secrets: [api-keys]
    volumes:
      - ${MODELS:-./model_artifacts}:/models:ro
    ports: ["127.0.0.1:8000:8000"]

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    entrypoint: [/bin/sh, /etc/prometheus/start.sh]
    command: [--storage.tsdb.path=/prometheus]
    tmpfs: [/tmp]
    environment:
      - *api-keys
      - *api-keys-file
    secrets: [api-keys]
    # The service's group, so that the keys file need not be readable by everyone.
    group_add: ["10001"]
    volumes:
      - ./docker/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    depends_on: [prometheus]
    # There is no account, and so no password. Whoever can reach the port may look, and no more.
    environment:
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/demur.json
    volumes:
      - ./docker/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./docker/grafana/datasources:/etc/grafana/provisioning/datasources:ro
    ports: ["127.0.0.1:3000:3000"]

secrets:
  api-keys:
    file: ${DEMUR_API_KEYS_FILE:-/dev/null}

volumes:
  prometheus:
