# docs/guides/containers.md has the steps of a first install.

imagePullPolicy: IfNotPresent
imagePullSecrets: []

collector:
  # Without collectors, agents need agent.collectors.
  enabled: true
  # Required: your build of deploy/containers/Containerfile.collector.
  image: ""
  replicas: 2
  database:
    # Required: a Secret that holds postgresql://USER:PASSWORD@HOST/NAME.
    secret: ""
    key: url
  notify:
    # A Secret that holds the URLs for notifications, with spaces or newlines between them.
    secret: ""
    key: urls
  # The fleet page, for the link in a notification. By default at the first of tlsNames.
  publicUrl: ""
  # Names by which browsers reach it from outside the cluster. Agents and the CLI need none.
  tlsNames: []
  # Further options of `apufleet-collector serve`, such as --prune-after=90d.
  extraArgs: []
  service:
    type: ClusterIP
    annotations: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []

agent:
  enabled: true
  # Required: your build of deploy/containers/Containerfile.agent, which holds the torch to check.
  image: ""
  # HOST:PORT of collectors elsewhere. By default, those of this release.
  collectors: []
  # The Secret whose key `token` is a join token. By default RELEASE-apufleet-join.
  joinSecret: ""
  # On the node. It holds the host's credential, so it must outlast the pod.
  stateDir: /var/lib/apufleet-agent
  # Labels of these hosts in the fleet.
  labels: {}
  # The agent's config file, in TOML: runtimes, [idle], probes and site checks.
  config: ""
  # Further variables, as in a pod's spec. Workers inherit HSA_*, HIP_* and the like.
  env: []
  # For server polls, which ask the node's loopback. It also opens /metrics on the node.
  hostNetwork: false
  # With neither of these, the agent runs on the nodes labelled apufleet/agent=true.
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
  priorityClassName: ""
  # No limits: checks size themselves by the node's memory, and a CPU quota would skew timings.
  # No amd.com/gpu either, which would take the node's only GPU from real workloads.
  resources:
    requests: {cpu: 20m, memory: 128Mi}
  # For a runtime on the node, such as a virtual environment.
  extraVolumes: []
  extraVolumeMounts: []

# These two need the Prometheus Operator. `labels` are those that your Prometheus selects by.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  # The Secret with a viewer's `token` and `ca.crt`. By default RELEASE-apufleet-prometheus.
  secret: ""
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap for each dashboard, which Grafana's sidecar finds by these labels.
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}
