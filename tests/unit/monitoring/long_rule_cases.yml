# As rule_cases.yml, for cases that last a day: at its interval, they would take ten seconds.
rule_files: [../../../deploy/prometheus/rules.yml]
evaluation_interval: 30m
tests:
  - name: a new or upgraded host has a day in which to run, which sleep does not renew
    interval: 30m
    input_series:
      - series: 'apufleet_host_online{job="apufleet-collector",instance="a",host="new",sleeps="false"}'
        values: 1x52
      - series: 'apufleet_host_health{job="apufleet-collector",instance="a",host="new",health="untested"}'
        values: 1x52
      - series: 'apufleet_host_joined_timestamp_seconds{job="apufleet-collector",instance="a",host="new"}'
        values: 0x52
      - series: 'apufleet_host_online{job="apufleet-collector",instance="a",host="upgraded",sleeps="true"}'
        values: 1x15 0x15 1x20
      - series: 'apufleet_host_health{job="apufleet-collector",instance="a",host="upgraded",health="healthy"}'
        values: 1 stale
      - series: 'apufleet_host_health{job="apufleet-collector",instance="a",host="upgraded",health="untested"}'
        values: _ 1x52
      - series: 'apufleet_host_online{job="apufleet-collector",instance="a",host="retested",sleeps="false"}'
        values: 1x52
      - series: 'apufleet_host_health{job="apufleet-collector",instance="a",host="retested",health="healthy"}'
        values: 1 stale _x31 1 stale
      - series: 'apufleet_host_health{job="apufleet-collector",instance="a",host="retested",health="untested"}'
        values: _ 1x30 stale 1x20
    alert_rule_test:
      - {alertname: ApufleetChecksStale, eval_time: 24h, exp_alerts: []}
      - alertname: ApufleetChecksStale
        eval_time: 26h
        exp_alerts:
          - exp_labels: {severity: warning, host: new}
            exp_annotations:
              summary: "new is online, but is stale or untested"
              runbook: docs/runbook.md#apufleetchecksstale
          - exp_labels: {severity: warning, host: upgraded}
            exp_annotations:
              summary: "upgraded is online, but is stale or untested"
              runbook: docs/runbook.md#apufleetchecksstale
