# Each alert has an entry in docs/runbook.md and cases in tests/unit/monitoring/rule_cases.yml.
#
# Collectors that share a database all serve the same series, so `max by` drops their `instance`
# before anything is counted.
#
# The collector judges health, and serves its reasons as apufleet_host_health_reason, so a worse
# reason hides no other. No rule here sets a limit on the age of a result.
groups:
  - name: apufleet-results
    rules:
      - alert: ApufleetWrongResult
        expr: |
          max by (host, runtime, check, device) (
            apufleet_failure{job="apufleet-collector", scope="host", state="open"}
          )
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.check }} fails on {{ $labels.host }} in runtime {{ $labels.runtime }}"
          runbook: docs/runbook.md#apufleetwrongresult

      - alert: ApufleetBuildWrongResult
        expr: |
          count by (build, check) (
            max by (host, build, check) (
              apufleet_failure{job="apufleet-collector", scope="build", state="open"}
            )
          )
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.check }} fails across build {{ $labels.build }} (hosts: {{ $value }})"
          runbook: docs/runbook.md#apufleetbuildwrongresult

      # Whatever makes a host failing and has no alert of its own. A GPU fault has no runtime, so an
      # acknowledged or shared failure does not hide it.
      - alert: ApufleetHostFailing
        expr: |
          max by (host) (
            apufleet_host_health_reason{job="apufleet-collector", health="failing"}
            unless on (host, runtime) apufleet_failure{job="apufleet-collector"}
          )
          unless on (host) apufleet_failure{job="apufleet-collector", scope="host", state="open"}
          unless on (host) apufleet_host_needs_attention{job="apufleet-collector"}
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.host }} is failing: `apufleet hosts {{ $labels.host }}` says why"
          runbook: docs/runbook.md#apufleethostfailing

      - alert: ApufleetRegression
        expr: |
          max by (host, kind) (
            apufleet_findings{job="apufleet-collector", state="open", suspect!="build",
              kind=~"regression|drift|outlier|backend_gone"}
          )
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.host }} has a confirmed finding: {{ $labels.kind }}"
          runbook: docs/runbook.md#apufleetregression

      - alert: ApufleetBuildRegression
        expr: |
          count by (build) (
            max by (host, build) (
              apufleet_findings{job="apufleet-collector", state="open", suspect="build",
                kind=~"regression|drift|outlier|backend_gone"}
            )
          )
        labels:
          severity: warning
        annotations:
          summary: "Build {{ $labels.build }} has a confirmed regression (hosts: {{ $value }})"
          runbook: docs/runbook.md#apufleetbuildregression

      # Hosts that could not be tested, where they are more than one of a build, and more than half.
      - record: build:apufleet_untested_hosts:count
        expr: |
          count by (build) (group by (host, build) (
            apufleet_stack_info{job="apufleet-collector", build!=""}
            and on (host, runtime)
              apufleet_host_health_reason{job="apufleet-collector", health="untested", kind="not_run"}
          )) > 1 > count by (build) (group by (host, build) (
            apufleet_stack_info{job="apufleet-collector"}
          )) / 2

      - alert: ApufleetNotTested
        expr: |
          max by (host, runtime) (
            apufleet_host_health_reason{job="apufleet-collector", health="untested", kind="not_run"}
          )
          unless on (host, runtime) apufleet_failure{job="apufleet-collector", state="open"}
          unless on (host, runtime) (
            apufleet_stack_info{job="apufleet-collector"}
            and on (build) build:apufleet_untested_hosts:count
          )
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.host }} could not be tested in runtime {{ $labels.runtime }}"
          runbook: docs/runbook.md#apufleetnottested

      - alert: ApufleetBuildNotTested
        expr: build:apufleet_untested_hosts:count
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "Build {{ $labels.build }} could not be tested (hosts: {{ $value }})"
          runbook: docs/runbook.md#apufleetbuildnottested

      # One alert for stale and untested, so that a move between them does not start it again. An
      # untested host counts once Prometheus has known it for a day, and not seen it tested in that
      # day. With `for: 1d`, a host that sleeps each night would never alert.
      - alert: ApufleetChecksStale
        expr: |
          max by (host) (
            apufleet_host_health_reason{job="apufleet-collector", kind="stale"}
            or apufleet_host_health_reason{job="apufleet-collector", kind="untested"}
              and on (host) last_over_time(apufleet_host_health{job="apufleet-collector"}[1d] offset 1d)
              unless on (host) last_over_time((
                apufleet_host_health{job="apufleet-collector"} unless on (host)
                  apufleet_host_health_reason{job="apufleet-collector", health=~"untested|stale"}
              )[1d:5m])
          )
          and on (host) apufleet_host_online{job="apufleet-collector"} == 1
          unless on (host)
            apufleet_host_health_reason{job="apufleet-collector", health="untested", kind="not_run"}
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.host }} is online, but is stale or untested"
          runbook: docs/runbook.md#apufleetchecksstale

  - name: apufleet-hardware
    rules:
      # These two wait for ApufleetHostFailing, which inhibits them if the GPU does not recover.
      - alert: ApufleetGpuReset
        expr: |
          sum by (host) (
            increase(apu_kernel_events_total{job="apufleet-agent",
              kind=~"reset|reset_failed|ring_reset|ring_reset_failed|vram_lost|wedged|resume_failed"}[30m])
          ) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The driver reset the GPU of {{ $labels.host }}, or could not"
          runbook: docs/runbook.md#apufleetgpureset

      - alert: ApufleetGpuFault
        expr: |
          sum by (host, kind) (
            increase(apu_kernel_events_total{job="apufleet-agent",
              kind=~"ring_timeout|ring_test|init_failed|page_fault|mes|queue_preemption|smu|thermal|svm_mapping|out_of_memory|display"}[30m])
          ) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The GPU of {{ $labels.host }} logged a fault: {{ $labels.kind }}"
          runbook: docs/runbook.md#apufleetgpufault

      # A loaded chip always meets some limit, so a limiter alone is no news.
      - alert: ApufleetThrottled
        expr: |
          max by (host, pci) (avg_over_time(apu_clock_hertz{job="apufleet-agent", clock="gfx"}[5m]))
          / max by (host, pci) (apu_clock_max_hertz{job="apufleet-agent", clock="gfx"})
          < 0.75
          and on (host, pci) avg_over_time(apu_gpu_busy_ratio{job="apufleet-agent"}[5m]) > 0.9
          and on (host, pci) rate(apu_throttle_ticks_total{job="apufleet-agent"}[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The GPU of {{ $labels.host }} is throttled to {{ $value | humanizePercentage }} of its top clock"
          runbook: docs/runbook.md#apufleetthrottled

      # A model that fills the GPU's limit while RAM is left is what these hosts are for.
      - alert: ApufleetLowHeadroom
        expr: |
          max by (host, pci) (apu_gpu_memory_headroom_bytes{job="apufleet-agent"}) < 4 * 2^30
          and on (host, pci) (
            apu_memory_pool_used_bytes{job="apufleet-agent"}
            / apu_memory_pool_bytes{job="apufleet-agent"}
          ) > 0.95
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.host }} is short of memory: the GPU can take {{ $value | humanize1024 }}B more"
          runbook: docs/runbook.md#apufleetlowheadroom

  - name: apufleet-service
    rules:
      - alert: ApufleetHostNeedsAttention
        expr: max by (host) (apufleet_host_needs_attention{job="apufleet-collector"})
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.host }} takes no jobs until someone looks at it"
          runbook: docs/runbook.md#apufleethostneedsattention

      - alert: ApufleetAgentOffline
        expr: max by (host) (apufleet_host_online{job="apufleet-collector", sleeps="false"}) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The agent of {{ $labels.host }} is not connected"
          runbook: docs/runbook.md#apufleetagentoffline

      - alert: ApufleetAgentNotScraped
        expr: |
          max by (host) (apufleet_host_online{job="apufleet-collector"}) == 1
          unless on (host) up{job="apufleet-agent"} == 1
        for: 30m
        labels:
          severity: info
        annotations:
          summary: "Prometheus cannot scrape {{ $labels.host }}, so no hardware alert covers it"
          runbook: docs/runbook.md#apufleetagentnotscraped

      # Neither a host that has had no GPU nor a firmware table of unknown version has stalled.
      - alert: ApufleetSourceStalled
        expr: |
          max by (host, source) (
            apufleet_source_up{job="apufleet-agent", source!~"amdgpu|gpu_metrics"} == 0
            or apufleet_source_up{job="apufleet-agent", source="gpu_metrics"} == 0
              unless on (host) apu_gpu_metrics_info{job="apufleet-agent", known="false"}
            or apufleet_source_up{job="apufleet-agent", source="amdgpu"} == 0
              and on (host) max_over_time(apufleet_source_up{job="apufleet-agent", source="amdgpu"}[1d]) == 1
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The agent of {{ $labels.host }} cannot read {{ $labels.source }}"
          runbook: docs/runbook.md#apufleetsourcestalled

      - alert: ApufleetSpoolGrowing
        expr: max by (host) (apufleet_spool_reports{job="apufleet-agent"}) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.host }} cannot deliver its results (reports: {{ $value }})"
          runbook: docs/runbook.md#apufleetspoolgrowing

      - alert: ApufleetSharedName
        expr: max by (host) (apufleet_host_health_reason{job="apufleet-collector", kind="shared_name"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A second machine calls itself {{ $labels.host }}, and is not being tested"
          runbook: docs/runbook.md#apufleetsharedname

      - alert: ApufleetNoCollector
        expr: absent(up{job="apufleet-collector"} == 1)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "No collector can be scraped, so no alert about results can fire"
          runbook: docs/runbook.md#apufleetnocollector

      - alert: ApufleetCollectorDown
        expr: |
          max by (instance) (up{job="apufleet-collector"}) == 0
          and on () up{job="apufleet-collector"} == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The collector at {{ $labels.instance }} is down, and another is up"
          runbook: docs/runbook.md#apufleetcollectordown

      - alert: ApufleetDatabaseDown
        expr: count(apufleet_database_up{job="apufleet-collector"} == 0)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The database cannot be read or written (collectors: {{ $value }})"
          runbook: docs/runbook.md#apufleetdatabasedown

      - alert: ApufleetNotificationsFailing
        expr: max by (receiver) (apufleet_notification_failures{job="apufleet-collector"}) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Notifications do not reach {{ $labels.receiver }}"
          runbook: docs/runbook.md#apufleetnotificationsfailing
