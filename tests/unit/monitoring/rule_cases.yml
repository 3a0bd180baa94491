# For `promtool test rules`. Collectors a and b serve the same fleet.
rule_files: [../../../deploy/prometheus/rules.yml]
evaluation_interval: 1m
tests:
  - name: a failure alerts until it is acknowledged, and a build's failure alerts once
    interval: 1m
    input_series:
      - series: 'apufleet_failure{job="apufleet-collector",instance="a",host="own",runtime="rocm",check="numerics",device="gpu",build="b1",scope="host",state="open"}'
        values: 1x5 stale
      - series: 'apufleet_failure{job="apufleet-collector",instance="b",host="own",runtime="rocm",check="numerics",device="gpu",build="b1",scope="host",state="open"}'
        values: 1x5 stale
      - series: 'apufleet_failure{job="apufleet-collector",instance="a",host="own",runtime="rocm",check="numerics",device="gpu",build="b1",scope="host",state="acknowledged"}'
        values: _x6 1x5
      - series: 'apufleet_failure{job="apufleet-collector",instance="a",host="h1",runtime="rocm",check="numerics",device="gpu",build="b1",scope="build",state="open"}'
        values: 1x5 stale
      - series: 'apufleet_failure{job="apufleet-collector",instance="b",host="h1",runtime="rocm",check="numerics",device="gpu",build="b1",scope="build",state="open"}'
        values: 1x5 stale
      - series: 'apufleet_failure{job="apufleet-collector",instance="a",host="h1",runtime="nightly",check="numerics",device="gpu",build="b1",scope="build",state="open"}'
        values: 1x5 stale
      - series: 'apufleet_failure{job="apufleet-collector",instance="a",host="h2",runtime="rocm",check="numerics",device="gpu",build="b1",scope="build",state="open"}'
        values: 1x5 stale
      - series: 'apufleet_failure{job="apufleet-collector",instance="a",host="h3",runtime="rocm",check="numerics",device="gpu",build="b1",scope="build",state="acknowledged"}'
        values: 1x10
    alert_rule_test:
      - alertname: ApufleetWrongResult
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, host: own, runtime: rocm, check: numerics, device: gpu}
            exp_annotations:
              summary: "numerics fails on own in runtime rocm"
              runbook: docs/runbook.md#apufleetwrongresult
      - {alertname: ApufleetWrongResult, eval_time: 8m, exp_alerts: []}
      - alertname: ApufleetBuildWrongResult
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, build: b1, check: numerics}
            exp_annotations:
              summary: "numerics fails across build b1 (hosts: 2)"
              runbook: docs/runbook.md#apufleetbuildwrongresult
      - {alertname: ApufleetBuildWrongResult, eval_time: 8m, exp_alerts: []}

  - name: a failing host alerts for as long as it fails, unless another alert tells of it
    interval: 1m
    input_series:
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="wedged",health="failing",kind="fault"}'
        values: 1x60 stale
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="b",host="wedged",health="failing",kind="fault"}'
        values: 1x60 stale
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="wedged",health="failing",kind="own_failure",runtime="rocm"}'
        values: 1x65
      - series: 'apufleet_failure{job="apufleet-collector",instance="a",host="wedged",runtime="rocm",check="numerics",device="gpu",build="b1",scope="host",state="acknowledged"}'
        values: 1x65
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="paged",health="failing",kind="fault"}'
        values: 1x65
      - series: 'apufleet_failure{job="apufleet-collector",instance="a",host="paged",runtime="rocm",check="numerics",device="gpu",build="b1",scope="host",state="open"}'
        values: 1x65
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="unstored",health="failing",kind="own_failure",runtime="rocm"}'
        values: 1x60 stale
    alert_rule_test:
      - alertname: ApufleetHostFailing
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: critical, host: wedged}
            exp_annotations:
              summary: "wedged is failing: `apufleet hosts wedged` says why"
              runbook: docs/runbook.md#apufleethostfailing
          - exp_labels: {severity: critical, host: unstored}
            exp_annotations:
              summary: "unstored is failing: `apufleet hosts unstored` says why"
              runbook: docs/runbook.md#apufleethostfailing
      - {alertname: ApufleetHostFailing, eval_time: 62m, exp_alerts: []}

  - name: a regression alerts until it is acknowledged, a build's once, and other findings never
    interval: 1m
    input_series:
      - series: 'apufleet_findings{job="apufleet-collector",instance="a",host="own",kind="regression",state="open",suspect="unclear",build="b1"}'
        values: 1x5 stale
      - series: 'apufleet_findings{job="apufleet-collector",instance="b",host="own",kind="regression",state="open",suspect="unclear",build="b1"}'
        values: 1x5 stale
      - series: 'apufleet_findings{job="apufleet-collector",instance="a",host="known",kind="regression",state="acknowledged",suspect="machine",build="b1"}'
        values: 1x10
      - series: 'apufleet_findings{job="apufleet-collector",instance="a",host="fast",kind="improvement",state="open",suspect="machine",build="b1"}'
        values: 1x10
      - series: 'apufleet_findings{job="apufleet-collector",instance="a",host="broken",kind="new_failure",state="open",suspect="machine",build="b1"}'
        values: 1x10
      - series: 'apufleet_findings{job="apufleet-collector",instance="a",host="h1",kind="regression",state="open",suspect="build",build="b1"}'
        values: 2x5 stale
      - series: 'apufleet_findings{job="apufleet-collector",instance="b",host="h1",kind="regression",state="open",suspect="build",build="b1"}'
        values: 2x5 stale
      - series: 'apufleet_findings{job="apufleet-collector",instance="a",host="h2",kind="drift",state="open",suspect="build",build="b1"}'
        values: 1x5 stale
      - series: 'apufleet_findings{job="apufleet-collector",instance="a",host="h3",kind="regression",state="acknowledged",suspect="build",build="b1"}'
        values: 1x10
      - series: 'apufleet_findings{job="apufleet-collector",instance="a",host="h4",kind="improvement",state="open",suspect="build",build="b1"}'
        values: 1x10
    alert_rule_test:
      - alertname: ApufleetRegression
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, host: own, kind: regression}
            exp_annotations:
              summary: "own has a confirmed finding: regression"
              runbook: docs/runbook.md#apufleetregression
      - {alertname: ApufleetRegression, eval_time: 8m, exp_alerts: []}
      - alertname: ApufleetBuildRegression
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, build: b1}
            exp_annotations:
              summary: "Build b1 has a confirmed regression (hosts: 2)"
              runbook: docs/runbook.md#apufleetbuildregression
      - {alertname: ApufleetBuildRegression, eval_time: 8m, exp_alerts: []}

  - name: what could not run and leaves a host untested is one alert for a runtime
    interval: 1m
    input_series:
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="h1",health="untested",kind="not_run",runtime="rocm"}'
        values: 1x70
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="b",host="h1",health="untested",kind="not_run",runtime="rocm"}'
        values: 1x70
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="h2",health="untested",kind="untested",runtime="rocm"}'
        values: 1x70
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="h2",health="healthy",kind="not_run",runtime="rocm"}'
        values: 1x70
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="known",health="untested",kind="not_run",runtime="rocm"}'
        values: 1x70
      - series: 'apufleet_failure{job="apufleet-collector",instance="a",host="known",runtime="rocm",check="numerics",device="gpu",build="b1",scope="host",state="acknowledged"}'
        values: 1x70
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="paged",health="untested",kind="not_run",runtime="rocm"}'
        values: 1x70
      - series: 'apufleet_failure{job="apufleet-collector",instance="a",host="paged",runtime="rocm",check="numerics",device="gpu",build="b1",scope="host",state="open"}'
        values: 1x70
    alert_rule_test:
      - {alertname: ApufleetNotTested, eval_time: 30m, exp_alerts: []}
      - alertname: ApufleetNotTested
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, host: h1, runtime: rocm}
            exp_annotations:
              summary: "h1 could not be tested in runtime rocm"
              runbook: docs/runbook.md#apufleetnottested
          - exp_labels: {severity: warning, host: known, runtime: rocm}
            exp_annotations:
              summary: "known could not be tested in runtime rocm"
              runbook: docs/runbook.md#apufleetnottested

  - name: a build whose hosts mostly cannot be tested is one alert
    interval: 1m
    input_series:
      - series: 'apufleet_stack_info{job="apufleet-collector",instance="a",host="h1",runtime="rocm",build="b1"}'
        values: 1x70
      - series: 'apufleet_stack_info{job="apufleet-collector",instance="b",host="h1",runtime="rocm",build="b1"}'
        values: 1x70
      - series: 'apufleet_stack_info{job="apufleet-collector",instance="a",host="h2",runtime="rocm",build="b1"}'
        values: 1x70
      - series: 'apufleet_stack_info{job="apufleet-collector",instance="a",host="h3",runtime="rocm",build="b1"}'
        values: 1x70
      - series: 'apufleet_stack_info{job="apufleet-collector",instance="a",host="h4",runtime="rocm",build="b2"}'
        values: 1x70
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="h1",health="untested",kind="not_run",runtime="rocm"}'
        values: 1x70
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="h2",health="untested",kind="not_run",runtime="rocm"}'
        values: 1x70
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="h4",health="untested",kind="not_run",runtime="rocm"}'
        values: 1x70
    alert_rule_test:
      - {alertname: ApufleetBuildNotTested, eval_time: 10m, exp_alerts: []}
      - alertname: ApufleetBuildNotTested
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, build: b1}
            exp_annotations:
              summary: "Build b1 could not be tested (hosts: 2)"
              runbook: docs/runbook.md#apufleetbuildnottested
      - alertname: ApufleetNotTested
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, host: h4, runtime: rocm}
            exp_annotations:
              summary: "h4 could not be tested in runtime rocm"
              runbook: docs/runbook.md#apufleetnottested

  - name: a stale host alerts while it is online
    interval: 1m
    input_series:
      - series: 'apufleet_host_online{job="apufleet-collector",instance="a",host="busy",sleeps="false"}'
        values: 1x70
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="busy",health="stale",kind="stale",runtime="rocm"}'
        values: 1x70
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="b",host="busy",health="stale",kind="stale",runtime="rocm"}'
        values: 1x70
      - series: 'apufleet_host_online{job="apufleet-collector",instance="a",host="laptop",sleeps="true"}'
        values: 1x70
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="laptop",health="stale",kind="stale",runtime="rocm"}'
        values: 1x70
      - series: 'apufleet_host_online{job="apufleet-collector",instance="a",host="asleep",sleeps="true"}'
        values: 0x70
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="asleep",health="stale",kind="stale",runtime="rocm"}'
        values: 1x70
      - series: 'apufleet_host_online{job="apufleet-collector",instance="a",host="slow",sleeps="false"}'
        values: 1x70
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="slow",health="degraded",kind="slow",runtime="rocm"}'
        values: 1x70
    alert_rule_test:
      - {alertname: ApufleetChecksStale, eval_time: 30m, exp_alerts: []}
      - alertname: ApufleetChecksStale
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, host: busy}
            exp_annotations:
              summary: "busy is online, but is stale or untested"
              runbook: docs/runbook.md#apufleetchecksstale
          - exp_labels: {severity: warning, host: laptop}
            exp_annotations:
              summary: "laptop is online, but is stale or untested"
              runbook: docs/runbook.md#apufleetchecksstale

  - name: new incidents alert for a while, and old ones and reboots do not
    interval: 1m
    input_series:
      - series: 'apu_kernel_events_total{job="apufleet-agent",host="h1",kind="reset"}'
        values: 0x5 1x60
      - series: 'apu_kernel_events_total{job="apufleet-agent",host="h1",kind="vram_lost"}'
        values: 0x5 1x60
      - series: 'apu_kernel_events_total{job="apufleet-agent",host="h2",kind="page_fault"}'
        values: 2x5 3x60
      - series: 'apu_kernel_events_total{job="apufleet-agent",host="old",kind="reset"}'
        values: 4x66
      - series: 'apu_kernel_events_total{job="apufleet-agent",host="rebooted",kind="mes"}'
        values: 3x5 0x60
      - series: 'apu_kernel_events_total{job="apufleet-agent",host="h3",kind="killed_entity"}'
        values: 0x5 1x60
    alert_rule_test:
      - alertname: ApufleetGpuReset
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, host: h1}
            exp_annotations:
              summary: "The driver reset the GPU of h1, or could not"
              runbook: docs/runbook.md#apufleetgpureset
      - {alertname: ApufleetGpuReset, eval_time: 45m, exp_alerts: []}
      - alertname: ApufleetGpuFault
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, host: h2, kind: page_fault}
            exp_annotations:
              summary: "The GPU of h2 logged a fault: page_fault"
              runbook: docs/runbook.md#apufleetgpufault
      - {alertname: ApufleetGpuFault, eval_time: 45m, exp_alerts: []}

  - name: throttling alerts only when it costs a busy GPU its clock
    interval: 1m
    input_series:
      - series: 'apu_clock_max_hertz{job="apufleet-agent",host="hot",pci="p",clock="gfx"}'
        values: 2800000000x45
      - series: 'apu_clock_max_hertz{job="apufleet-agent",host="at-its-limit",pci="p",clock="gfx"}'
        values: 2800000000x45
      - series: 'apu_clock_max_hertz{job="apufleet-agent",host="idle",pci="p",clock="gfx"}'
        values: 2800000000x45
      - series: 'apu_clock_max_hertz{job="apufleet-agent",host="unthrottled",pci="p",clock="gfx"}'
        values: 2800000000x45
      - series: 'apu_clock_hertz{job="apufleet-agent",host="hot",pci="p",clock="gfx"}'
        values: 2800000000x4 1400000000x40
      - series: 'apu_gpu_busy_ratio{job="apufleet-agent",host="hot",pci="p"}'
        values: 1x45
      - series: 'apu_throttle_ticks_total{job="apufleet-agent",host="hot",pci="p",reason="thm_gfx"}'
        values: 0+900x45
      - series: 'apu_throttle_ticks_total{job="apufleet-agent",host="hot",pci="p",reason="spl"}'
        values: 0+900x45
      - series: 'apu_clock_hertz{job="apufleet-agent",host="at-its-limit",pci="p",clock="gfx"}'
        values: 2800000000x4 2600000000x40
      - series: 'apu_gpu_busy_ratio{job="apufleet-agent",host="at-its-limit",pci="p"}'
        values: 1x45
      - series: 'apu_throttle_ticks_total{job="apufleet-agent",host="at-its-limit",pci="p",reason="thm_gfx"}'
        values: 0+900x45
      - series: 'apu_clock_hertz{job="apufleet-agent",host="idle",pci="p",clock="gfx"}'
        values: 2800000000x4 600000000x40
      - series: 'apu_gpu_busy_ratio{job="apufleet-agent",host="idle",pci="p"}'
        values: 0x45
      - series: 'apu_throttle_ticks_total{job="apufleet-agent",host="idle",pci="p",reason="thm_gfx"}'
        values: 0+900x45
      - series: 'apu_clock_hertz{job="apufleet-agent",host="unthrottled",pci="p",clock="gfx"}'
        values: 2800000000x4 1400000000x40
      - series: 'apu_gpu_busy_ratio{job="apufleet-agent",host="unthrottled",pci="p"}'
        values: 1x45
      - series: 'apu_throttle_ticks_total{job="apufleet-agent",host="unthrottled",pci="p",reason="thm_gfx"}'
        values: 5000x45
    alert_rule_test:
      - {alertname: ApufleetThrottled, eval_time: 15m, exp_alerts: []}
      - alertname: ApufleetThrottled
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, host: hot, pci: p}
            exp_annotations:
              summary: "The GPU of hot is throttled to 50% of its top clock"
              runbook: docs/runbook.md#apufleetthrottled

  - name: low headroom alerts only when the pool is nearly full too
    interval: 1m
    input_series:
      - series: 'apu_gpu_memory_headroom_bytes{job="apufleet-agent",host="full",pci="p"}'
        values: 1073741824x20
      - series: 'apu_memory_pool_used_bytes{job="apufleet-agent",host="full",pci="p"}'
        values: 126e9x20
      - series: 'apu_memory_pool_bytes{job="apufleet-agent",host="full",pci="p"}'
        values: 128e9x20
      - series: 'apu_gpu_memory_headroom_bytes{job="apufleet-agent",host="at-gtt-limit",pci="p"}'
        values: 1073741824x20
      - series: 'apu_memory_pool_used_bytes{job="apufleet-agent",host="at-gtt-limit",pci="p"}'
        values: 70e9x20
      - series: 'apu_memory_pool_bytes{job="apufleet-agent",host="at-gtt-limit",pci="p"}'
        values: 128e9x20
      - series: 'apu_gpu_memory_headroom_bytes{job="apufleet-agent",host="reclaimable",pci="p"}'
        values: 34359738368x20
      - series: 'apu_memory_pool_used_bytes{job="apufleet-agent",host="reclaimable",pci="p"}'
        values: 126e9x20
      - series: 'apu_memory_pool_bytes{job="apufleet-agent",host="reclaimable",pci="p"}'
        values: 128e9x20
    alert_rule_test:
      - {alertname: ApufleetLowHeadroom, eval_time: 5m, exp_alerts: []}
      - alertname: ApufleetLowHeadroom
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, host: full, pci: p}
            exp_annotations:
              summary: "full is short of memory: the GPU can take 1GiB more"
              runbook: docs/runbook.md#apufleetlowheadroom

  - name: a host needs attention until it says otherwise
    interval: 1m
    input_series:
      - series: 'apufleet_host_needs_attention{job="apufleet-collector",instance="a",host="h1"}'
        values: 1x10 stale
      - series: 'apufleet_host_needs_attention{job="apufleet-collector",instance="b",host="h1"}'
        values: 1x10 stale
    alert_rule_test:
      - alertname: ApufleetHostNeedsAttention
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, host: h1}
            exp_annotations:
              summary: "h1 takes no jobs until someone looks at it"
              runbook: docs/runbook.md#apufleethostneedsattention
      - {alertname: ApufleetHostNeedsAttention, eval_time: 12m, exp_alerts: []}

  - name: an offline agent alerts unless its host sleeps or is soon back
    interval: 1m
    input_series:
      - series: 'apufleet_host_online{job="apufleet-collector",instance="a",host="gone",sleeps="false"}'
        values: 0x30
      - series: 'apufleet_host_online{job="apufleet-collector",instance="b",host="gone",sleeps="false"}'
        values: 0x30
      - series: 'apufleet_host_online{job="apufleet-collector",instance="a",host="laptop",sleeps="true"}'
        values: 0x30
      - series: 'apufleet_host_online{job="apufleet-collector",instance="a",host="rebooted",sleeps="false"}'
        values: 1x12 0x5 1x12
    alert_rule_test:
      - {alertname: ApufleetAgentOffline, eval_time: 10m, exp_alerts: []}
      - alertname: ApufleetAgentOffline
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, host: gone}
            exp_annotations:
              summary: "The agent of gone is not connected"
              runbook: docs/runbook.md#apufleetagentoffline

  - name: an online host that is not scraped
    interval: 1m
    input_series:
      - series: 'apufleet_host_online{job="apufleet-collector",instance="a",host="walled",sleeps="false"}'
        values: 1x40
      - series: 'apufleet_host_online{job="apufleet-collector",instance="b",host="walled",sleeps="false"}'
        values: 1x40
      - series: 'up{job="apufleet-agent",host="walled"}'
        values: 0x40
      - series: 'apufleet_host_online{job="apufleet-collector",instance="a",host="unlisted",sleeps="false"}'
        values: 1x40
      - series: 'apufleet_host_online{job="apufleet-collector",instance="a",host="fine",sleeps="false"}'
        values: 1x40
      - series: 'up{job="apufleet-agent",host="fine"}'
        values: 1x40
      - series: 'apufleet_host_online{job="apufleet-collector",instance="a",host="away",sleeps="false"}'
        values: 0x40
    alert_rule_test:
      - {alertname: ApufleetAgentNotScraped, eval_time: 20m, exp_alerts: []}
      - alertname: ApufleetAgentNotScraped
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: info, host: walled}
            exp_annotations:
              summary: "Prometheus cannot scrape walled, so no hardware alert covers it"
              runbook: docs/runbook.md#apufleetagentnotscraped
          - exp_labels: {severity: info, host: unlisted}
            exp_annotations:
              summary: "Prometheus cannot scrape unlisted, so no hardware alert covers it"
              runbook: docs/runbook.md#apufleetagentnotscraped

  - name: a source that stalls alerts, and one that a host never had does not
    interval: 1m
    input_series:
      - series: 'apufleet_source_up{job="apufleet-agent",host="h1",source="hwmon"}'
        values: 1x2 0x20
      - series: 'apufleet_source_up{job="apufleet-agent",host="h1",source="gpu_metrics"}'
        values: 1x2 0x20
      - series: 'apufleet_source_up{job="apufleet-agent",host="h1",source="kmsg"}'
        values: 1x23
      - series: 'apufleet_source_up{job="apufleet-agent",host="lost-gpu",source="amdgpu"}'
        values: 1x2 0x20
      - series: 'apufleet_source_up{job="apufleet-agent",host="no-gpu",source="amdgpu"}'
        values: 0x23
      - series: 'apufleet_source_up{job="apufleet-agent",host="new-table",source="gpu_metrics"}'
        values: 0x23
      - series: 'apu_gpu_metrics_info{job="apufleet-agent",host="new-table",known="false"}'
        values: 1x23
    alert_rule_test:
      - {alertname: ApufleetSourceStalled, eval_time: 8m, exp_alerts: []}
      - alertname: ApufleetSourceStalled
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, host: h1, source: hwmon}
            exp_annotations:
              summary: "The agent of h1 cannot read hwmon"
              runbook: docs/runbook.md#apufleetsourcestalled
          - exp_labels: {severity: warning, host: h1, source: gpu_metrics}
            exp_annotations:
              summary: "The agent of h1 cannot read gpu_metrics"
              runbook: docs/runbook.md#apufleetsourcestalled
          - exp_labels: {severity: warning, host: lost-gpu, source: amdgpu}
            exp_annotations:
              summary: "The agent of lost-gpu cannot read amdgpu"
              runbook: docs/runbook.md#apufleetsourcestalled

  - name: a spool that does not drain
    interval: 1m
    input_series:
      - series: 'apufleet_spool_reports{job="apufleet-agent",host="h1"}'
        values: 1x15 2x25
      - series: 'apufleet_spool_reports{job="apufleet-agent",host="h2"}'
        values: 1x20 0 1x20
    alert_rule_test:
      - {alertname: ApufleetSpoolGrowing, eval_time: 20m, exp_alerts: []}
      - alertname: ApufleetSpoolGrowing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, host: h1}
            exp_annotations:
              summary: "h1 cannot deliver its results (reports: 2)"
              runbook: docs/runbook.md#apufleetspoolgrowing

  - name: one collector goes down, and then the other
    interval: 1m
    input_series:
      - series: 'up{job="apufleet-collector",instance="a"}'
        values: 0x40
      - series: 'up{job="apufleet-collector",instance="b"}'
        values: 1x20 0x20
    alert_rule_test:
      - alertname: ApufleetCollectorDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "The collector at a is down, and another is up"
              runbook: docs/runbook.md#apufleetcollectordown
      - {alertname: ApufleetNoCollector, eval_time: 15m, exp_alerts: []}
      - alertname: ApufleetNoCollector
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No collector can be scraped, so no alert about results can fire"
              runbook: docs/runbook.md#apufleetnocollector
      - {alertname: ApufleetCollectorDown, eval_time: 35m, exp_alerts: []}

  - name: a receiver that stays down is one alert, and one that recovers is none
    interval: 1m
    input_series:
      - series: 'apufleet_notification_failures{job="apufleet-collector",instance="a",receiver="ntfy"}'
        values: 0 1+1x20
      - series: 'apufleet_notification_failures{job="apufleet-collector",instance="b",receiver="ntfy"}'
        values: 0 1+1x20
      - series: 'apufleet_notification_failures{job="apufleet-collector",instance="a",receiver="mail"}'
        values: 0 1+1x5 0x15
    alert_rule_test:
      - {alertname: ApufleetNotificationsFailing, eval_time: 10m, exp_alerts: []}
      - alertname: ApufleetNotificationsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, receiver: ntfy}
            exp_annotations:
              summary: "Notifications do not reach ntfy"
              runbook: docs/runbook.md#apufleetnotificationsfailing

  - name: a second machine under one name
    interval: 1m
    input_series:
      - series: 'apufleet_host_health_reason{job="apufleet-collector",instance="a",host="h",health="healthy",kind="shared_name",runtime=""}'
        values: 1x10
    alert_rule_test:
      - {alertname: ApufleetSharedName, eval_time: 2m, exp_alerts: []}
      - alertname: ApufleetSharedName
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, host: h}
            exp_annotations:
              summary: "A second machine calls itself h, and is not being tested"
              runbook: docs/runbook.md#apufleetsharedname

  - name: a database outage is one alert
    interval: 1m
    input_series:
      - series: 'apufleet_database_up{job="apufleet-collector",instance="a"}'
        values: 1x5 0x10
      - series: 'apufleet_database_up{job="apufleet-collector",instance="b"}'
        values: 1x5 0x10
    alert_rule_test:
      - {alertname: ApufleetDatabaseDown, eval_time: 5m, exp_alerts: []}
      - alertname: ApufleetDatabaseDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "The database cannot be read or written (collectors: 2)"
              runbook: docs/runbook.md#apufleetdatabasedown
