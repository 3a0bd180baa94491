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
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="new",health="untested",kind="untested",runtime="rocm"}'
        values: 1x52
      - series: 'apufleet_host_online{job="apufleet-collector",instance="a",host="upgraded",sleeps="true"}'
        values: 1x15 0x15 1x20
      - series: 'apufleet_host_health{job="apufleet-collector",instance="a",host="upgraded",health="healthy"}'
        values: 1 stale
      - series: 'apufleet_host_health{job="apufleet-collector",instance="a",host="upgraded",health="untested"}'
        values: _ 1x52
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="upgraded",health="untested",kind="untested",runtime="rocm"}'
        values: _ 1x52
      - series: 'apufleet_host_online{job="apufleet-collector",instance="a",host="retested",sleeps="false"}'
        values: 1x52
      - series: 'apufleet_host_health{job="apufleet-collector",instance="a",host="retested",health="healthy"}'
        values: _x32 1 stale
      - series: 'apufleet_host_health{job="apufleet-collector",instance="a",host="retested",health="untested"}'
        values: 1x31 stale 1x20
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="retested",health="untested",kind="untested",runtime="rocm"}'
        values: 1x31 stale 1x20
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

  - name: an upgrade gives a failing host its day too, and a stale host none
    interval: 30m
    input_series:
      - series: 'apufleet_host_online{job="apufleet-collector",instance="a",host="known",sleeps="false"}'
        values: 1x52
      - series: 'apufleet_host_health{job="apufleet-collector",instance="a",host="known",health="failing"}'
        values: 1x52
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="known",health="untested",kind="untested",runtime="rocm"}'
        values: _x48 1x4
      - series: 'apufleet_host_online{job="apufleet-collector",instance="a",host="both",sleeps="false"}'
        values: 1x52
      - series: 'apufleet_host_health{job="apufleet-collector",instance="a",host="both",health="stale"}'
        values: 1x50 stale
      - series: 'apufleet_host_health{job="apufleet-collector",instance="a",host="both",health="untested"}'
        values: _x51 1x1
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="both",health="stale",kind="stale",runtime="rocm"}'
        values: 1x50 stale
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="both",health="untested",kind="untested",runtime="rocm"}'
        values: _x51 1x1
    alert_rule_test:
      - alertname: ApufleetChecksStale
        eval_time: 26h
        exp_alerts:
          - exp_labels: {severity: warning, host: both}
            exp_annotations:
              summary: "both is online, but is stale or untested"
              runbook: docs/runbook.md#apufleetchecksstale
