{{/* A Service's name starts with a letter, and has at most 63 characters with any suffix. */}}
{{- define "apufleet.name" -}}
{{- $name := ternary .Release.Name (printf "%s-apufleet" .Release.Name) (contains "apufleet" .Release.Name) -}}
{{- if regexMatch "^[0-9]" $name -}}
{{- $name = printf "apufleet-%s" .Release.Name -}}
{{- end -}}
{{- $name | replace "." "-" | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{- define "apufleet.joinSecret" -}}
{{- .Values.agent.joinSecret | default (printf "%s-join" (include "apufleet.name" .)) -}}
{{- end -}}

{{- define "apufleet.viewerSecret" -}}
{{- .Values.serviceMonitor.secret | default (printf "%s-prometheus" (include "apufleet.name" .)) -}}
{{- end -}}

{{/* These two take a list of the root and a component. */}}
{{- define "apufleet.selector" -}}
app.kubernetes.io/name: apufleet
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "apufleet.labels" -}}
{{ include "apufleet.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}
