{{- $name := include "rescind.secret" . }}
{{- $found := lookup "v1" "Secret" .Release.Namespace $name }}
{{- $data := $found.data | default dict }}
{{- $redis := .Values.redis.external }}
{{- $nats := print "-nats-" (.Values.nats.external.auth | default "password") }}
{{- $keys := list "root-token" (print "root" $nats) (print "controlplane" $nats) "redis-password" }}
{{- if and (eq $redis.mode "sentinel") $redis.sentinelAuth }}
{{- $keys = append $keys "redis-sentinel-password" }}
{{- end }}
{{- range $client, $_ := include "rescind.clients" . | fromJson }}
{{- $keys = concat $keys (list (print $client "-token") (print $client $nats)) }}
{{- end }}

{{- /* One missing or unusable key would keep the chart's NATS from restarting, and so cut off everyone. */}}
{{- range $key := empty $data | ternary list $keys }}
{{- $value := get $data $key | b64dec }}
{{- $own := empty (hasPrefix "redis-" $key | ternary $redis.addresses $.Values.nats.external.addresses) }}
{{- $rule := list `^[^\s/?#\[\]]+$` "goes into a URL, so it cannot have a space, a newline or any of / ? # [ ]" }}
{{- if hasSuffix "-token" $key }}
{{- $rule = list `^\s*[!-~]{24,512}\s*$` "must be 24 to 512 ASCII characters" }}
{{- else if hasSuffix "-creds" $key }}
{{- $rule = list `(?m)^\s*(eyJ[\w.-]+|SU[A-Z2-7]{56})\s*$` "must hold a credentials file, a user's NKey seed or a JWT" }}
{{- else if $own }}
{{- $rule = list `^[A-Za-z][\w.-]*$` "must begin with a letter and keep to letters, digits and _ . - with no newline" }}
{{- end }}
{{- if and $value (not (regexMatch (first $rule) $value)) }}
{{- fail (printf "%s in the Secret %s %s" $key $name (last $rule)) }}
{{- else if and (not $value) $.Values.credentials.existingSecret }}
{{- fail (printf "the Secret %s has no %s; add it first" $name $key) }}
{{- end }}
{{- end }}

{{- if not .Values.credentials.existingSecret }}
{{- if and .Release.IsUpgrade (not $data) }}
{{- fail (printf "the Secret %s cannot be found, and new credentials would lock out the pods that are running. Restore it, or set credentials.existingSecret. For a dry run, use --dry-run=server" $name) }}
{{- end }}
{{- $added := false }}
{{- range $keys }}
{{- if not (get $data .) }}
{{- /* NATS would read a password that begins with a digit as a number. */}}
{{- $_ := set $data . (print (hasSuffix "-token" . | ternary "rsc_" "pw") (randAlphaNum 43) | b64enc) }}
{{- $added = true }}
{{- end }}
{{- end }}
{{- if $added }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation" }}
# A hook, since a rollback would otherwise bring back a root token that had been replaced, and an uninstall
# would remove the tokens that the volumes know. Helm deletes it first, so it is here only when it gains a key.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ merge (include "rescind.labels" (list . "credentials") | fromYaml) (($found.metadata).labels | default dict) | toJson }}
  annotations: {{ merge $hook (($found.metadata).annotations | default dict) | toJson }}
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}
{{- end }}
