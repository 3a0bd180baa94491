# As it stands, alerts show on Alertmanager's page and are sent nowhere: fill in the receiver.
route:
  receiver: operators
  # One message for each kind of trouble, however many hosts have it.
  group_by: [alertname, build]
  group_wait: 1m
  group_interval: 10m
  repeat_interval: 24h

receivers:
  - name: operators
    # webhook_configs:
    #   - url: https://chat.example.org/hooks/apufleet
    # email_configs:
    #   - to: gpu-owners@example.org
    #     from: alertmanager@example.org
    #     smarthost: mail.example.org:587

inhibit_rules:
  # No agent can deliver its reports then.
  - source_matchers: ['alertname =~ "ApufleetNoCollector|ApufleetDatabaseDown"']
    target_matchers: ['alertname = "ApufleetSpoolGrowing"']
  - source_matchers: ['alertname = "ApufleetAgentOffline"']
    target_matchers: ['alertname = "ApufleetSpoolGrowing"']
    equal: [host]
  # A reset follows the timeouts and faults that led to it.
  - source_matchers: ['alertname = "ApufleetGpuReset"']
    target_matchers: ['alertname = "ApufleetGpuFault"']
    equal: [host]
  # A failing host has paged already, and its alert outlasts those about its kernel's log.
  - source_matchers:
      - 'alertname =~ "ApufleetHostFailing|ApufleetHostNeedsAttention|ApufleetWrongResult"'
    target_matchers: ['alertname =~ "ApufleetGpuReset|ApufleetGpuFault"']
    equal: [host]
