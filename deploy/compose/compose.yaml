# A collector on PostgreSQL, with Prometheus, Alertmanager and Grafana. Agents run on the GPU hosts.
# docs/guides/containers.md has the steps of a first run.
name: apufleet

x-collector: &collector
  build:
    context: ../..
    dockerfile: deploy/containers/Containerfile.collector
  environment: &database
    APUFLEET_DB: postgresql://apufleet@postgres:5432/apufleet
    # Apart from the URL, where some characters would need escaping.
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?there is no default password, so set one in .env}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  networks: [default, database]

services:
  postgres:
    image: ${POSTGRES_IMAGE:-postgres:17}
    restart: unless-stopped
    environment:
      POSTGRES_USER: apufleet
      POSTGRES_DB: apufleet
      POSTGRES_PASSWORD: *password
    shm_size: 256m
    volumes:
      - postgres:/var/lib/postgresql/data
    networks: [database]
    healthcheck:
      # Over TCP, since the server that the image runs while it initialises has only a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=apufleet]
      interval: 5s
      start_period: 2m

  collector:
    <<: *collector
    environment:
      <<: *database
      APUFLEET_NOTIFY: ${NOTIFY:-}
    restart: unless-stopped
    command:
      - serve
      - --listen=0.0.0.0:21152
      - --http=0.0.0.0:21153
      - --tls-name=${COLLECTOR_NAME:-localhost}
    ports: ["21152:21152", "21153:21153"]
    volumes:
      - collector:/var/lib/apufleet-collector
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - |
          import http.client, ssl
          trust = ssl.create_default_context(cafile="/var/lib/apufleet-collector/ca.crt")
          connection = http.client.HTTPSConnection("localhost:21153", context=trust)
          connection.request("GET", "/healthz")
          raise SystemExit(connection.getresponse().status != 200)
      interval: 5s
      # Long enough for a migration.
      start_period: 30m

  # Runs at each `up`, and keeps a token that still works. Its files have mode 0600, so it runs as
  # Prometheus's user.
  provision:
    <<: *collector
    user: &prometheus-user "65534:65534"
    command:
      - provision
      - --role=viewer
      - --name=prometheus
      - --into=/var/lib/apufleet-prometheus
      # In place of the image's, which is closed to this user.
      - --state-dir=/tmp
    volumes:
      - prometheus-access:/var/lib/apufleet-prometheus
    depends_on:
      collector: {condition: service_healthy}

  prometheus:
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    restart: unless-stopped
    user: *prometheus-user
    # The shipped config is for one machine, and Prometheus expands no variables in it.
    entrypoint:
      - sh
      - -ec
      - |
        sed -e 's|localhost:21153|collector:21153|' -e 's|localhost:9093|alertmanager:9093|' \
            -e 's|- rules.yml|- /etc/prometheus/rules.yml|' \
            /etc/prometheus/prometheus.yml >/prometheus/prometheus.yml
        exec prometheus "$$@"
      - prometheus
    command:
      - --config.file=/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=${PROMETHEUS_RETENTION:-90d}
      - --web.listen-address=0.0.0.0:9090
    # It has no login.
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/rules.yml:/etc/prometheus/rules.yml:ro
      - prometheus-access:/etc/prometheus/apufleet:ro
      - prometheus:/prometheus
    depends_on:
      provision: {condition: service_completed_successfully}

  alertmanager:
    image: ${ALERTMANAGER_IMAGE:-prom/alertmanager:v0.28.1}
    restart: unless-stopped
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.listen-address=0.0.0.0:9093
      - --cluster.listen-address=
    # It has no login.
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ../alertmanager/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager

  grafana:
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?there is no default password, so set one in .env}
      PROMETHEUS_URL: http://prometheus:9090
    # Its login is plain HTTP.
    ports: ["${GRAFANA_ADDRESS:-127.0.0.1}:3000:3000"]
    volumes:
      - ../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../grafana/dashboards:/var/lib/grafana/dashboards/apufleet:ro
      - grafana:/var/lib/grafana

networks:
  database:
    internal: true

volumes:
  postgres:
  collector:
  prometheus-access:
  prometheus:
  alertmanager:
  grafana:
