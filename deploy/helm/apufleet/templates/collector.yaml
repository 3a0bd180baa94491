{{- if .Values.collector.enabled }}
{{- $values := .Values.collector }}
{{- $name := printf "%s-collector" (include "apufleet.name" .) }}
{{- $component := list . "collector" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "apufleet.labels" $component | nindent 4 }}
spec:
  replicas: {{ $values.replicas }}
  # A new release migrates the database, which an old one must not be using. Agents keep their
  # results meanwhile.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "apufleet.selector" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "apufleet.labels" $component | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # Their variables would start with APUFLEET_, as options do.
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson $values.nodeSelector }}
      tolerations: {{ toJson $values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "apufleet.selector" $component | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: collector
          image: {{ required "set collector.image to your build of deploy/containers/Containerfile.collector" $values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - serve
            - --listen=0.0.0.0:21152
            - --http=0.0.0.0:21153
            {{- $service := printf "%s.%s" $name .Release.Namespace }}
            {{- range concat (list $name $service (printf "%s.svc" $service)) $values.tlsNames }}
            - {{ printf "--tls-name=%s" . | quote }}
            {{- end }}
            {{- $known := first $values.tlsNames | default (printf "%s.svc" $service) }}
            - {{ printf "--public-url=%s" ($values.publicUrl | default (printf "https://%s:21153" $known)) | quote }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: APUFLEET_DB
              valueFrom:
                secretKeyRef:
                  name: {{ required "set collector.database.secret to a Secret that holds the PostgreSQL URL; there is no default database or password" $values.database.secret | quote }}
                  key: {{ quote $values.database.key }}
            {{- if $values.notify.secret }}
            - name: APUFLEET_NOTIFY
              valueFrom:
                secretKeyRef:
                  name: {{ quote $values.notify.secret }}
                  key: {{ quote $values.notify.key }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 21152}
            - {name: https, containerPort: 21153}
          # The kubelet's gRPC probe cannot speak TLS. /healthz fails while the database is down,
          # which no restart cures, so only readiness asks it. A migration may take 30 minutes.
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            tcpSocket: {port: grpc}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          resources: {{ toJson $values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/apufleet-collector}
            - {name: tmp, mountPath: /tmp}
      volumes:
        # All that must last, the CA included, is in the database.
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "apufleet.labels" $component | nindent 4 }}
  annotations: {{ toJson $values.service.annotations }}
spec:
  type: {{ $values.service.type }}
  selector: {{- include "apufleet.selector" $component | nindent 4 }}
  ports:
    # The collector ends TLS itself, so a mesh must pass it through.
    - {name: grpc, port: 21152, targetPort: grpc, appProtocol: tls}
    - {name: https, port: 21153, targetPort: https, appProtocol: https}
{{- if gt (int $values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "apufleet.labels" $component | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "apufleet.selector" $component | nindent 6 }}
{{- end }}
{{- end }}
