# For a Prometheus on the collector's machine. docs/guides/monitoring.md says how to make the two
# files under /etc/prometheus/apufleet, and what to change for other machines or more collectors.
global:
  scrape_interval: 15s
  evaluation_interval: 30s

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["localhost:9093"]

# The rules select series by these two job names.
scrape_configs:
  - job_name: apufleet-collector
    scrape_interval: 30s
    scheme: https
    tls_config: &tls
      ca_file: /etc/prometheus/apufleet/ca.crt
      server_name: apufleet-collector
    authorization: &viewer
      # The default, but Prometheus 2.42 does not apply it to service discovery.
      type: Bearer
      credentials_file: /etc/prometheus/apufleet/token
    static_configs:
      - targets: ["localhost:21153"]

  # The token goes only to the collector. Agents serve plain HTTP.
  - job_name: apufleet-agent
    # An agent has a few hundred series. This bounds what a broken one can cost.
    sample_limit: 20000
    follow_redirects: false
    http_sd_configs:
      - url: https://localhost:21153/sd
        refresh_interval: 30s
        tls_config: *tls
        authorization: *viewer
